//! Moving objects between the version that a call speaks and the one that is stored, where that takes a webhook.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;

use super::{Call, Slot, selection::Selection};
use crate::{
    catalog::Kind,
    status::Result,
    store::{Object, Store},
};

/// How many objects one call to a webhook carries.
const BATCH: usize = 500;

/// Replaces the objects that are stored in another version than the kind's by their conversions.
pub(super) async fn to_served(
    store: &Store,
    kind: &Kind,
    slot: &Slot,
    mut foreign: Vec<&mut Arc<Object>>,
) -> Result<()> {
    let (Some(converter), version) = (kind.converter(), kind.resource.api_version()) else { return Ok(()) };
    foreign.retain(|object| !is_in(object, version));
    for batch in foreign.chunks_mut(BATCH) {
        slot.release();
        let values = batch.iter().map(|object| object.value()).collect();
        let converted = converter.convert(store, values, version).await?;
        for (object, value) in batch.iter_mut().zip(converted) {
            let mut served = Object::unsaved(object.key.clone(), &value);
            served.revision = object.revision;
            **object = Arc::new(served);
        }
    }
    Ok(())
}

fn is_in(object: &Object, version: &str) -> bool {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Head {
        api_version: String,
    }
    object.parse::<Head>().is_some_and(|head| head.api_version == version)
}

impl Call {
    /// A stored object, in the call's version.
    pub(super) async fn served(&self, mut object: Arc<Object>) -> Result<Arc<Object>> {
        if self.kind.converter().is_some() {
            Box::pin(to_served(&self.server.store, &self.kind, &self.slot, vec![&mut object])).await?;
        }
        Ok(object)
    }

    /// Selected objects in the call's version, without those that turn out not to match in it.
    pub(super) async fn narrow(
        &self,
        selection: &Selection,
        mut objects: Vec<Arc<Object>>,
    ) -> Result<Vec<Arc<Object>>> {
        if self.kind.converter().is_some() {
            Box::pin(to_served(&self.server.store, &self.kind, &self.slot, objects.iter_mut().collect())).await?;
            objects.retain(|object| selection.matches_converted(object));
        }
        Ok(objects)
    }

    /// Such an object is written again even if nothing changes, which is how objects are migrated.
    pub(super) fn is_stored_in_old_version(&self, object: &Object) -> bool {
        self.kind.converted_storage().is_some_and(|storage| !is_in(object, storage.resource.api_version()))
    }

    /// An object of the call's version, as it is to be stored.
    pub(super) async fn to_stored(&self, object: Value) -> Result<Value> {
        let Some(storage) = self.kind.converted_storage() else { return Ok(self.kind.to_stored(object)) };
        Box::pin(self.translate(object, &self.kind, storage)).await
    }

    /// Takes an object from one row to another that serves the same collection.
    pub(super) async fn translate(&self, mut object: Value, from: &Kind, to: &Kind) -> Result<Value> {
        let version = to.resource.api_version();
        if object.is_null() || from.resource.api_version() == version {
            return Ok(object);
        }
        if to.definition.is_none() {
            return Ok(to.resource.from_stored(from.resource.to_stored(object)));
        }
        if let Some(converter) = self.kind.converter() {
            self.slot.release();
            object = converter.convert(&self.server.store, vec![object], version).await?.pop().unwrap_or_default();
        }
        Ok(to.adopt(object))
    }
}
