//! Makes a container's image present, as its pull policy says.

use std::path::{Path, PathBuf};

use keelson_cri::v1;
use tokio::time::Instant;

use super::{Job, Result};
use crate::duration;
use crate::images::{Keyring, Reference};
use crate::pod::spec::Member;
use crate::pod::state::{Image, NEVER_PULL, PULL_FAILED, Problem};
use crate::pod::step::Outcome;

impl Job {
    pub(super) async fn fetch(&self, member: Member<'_>) -> Result {
        let wanted = member.image();
        let reference = Reference::parse(wanted)
            .map_err(|why| Problem::new("InvalidImageName", format!("couldn't parse image name {wanted:?}: {why}")))?;
        let name = if reference.versioned { wanted.to_owned() } else { format!("{wanted}:latest") };
        let default = if name.ends_with(":latest") { "Always" } else { "IfNotPresent" };
        let policy = member.container.image_pull_policy.as_deref().unwrap_or(default);

        let mut present = if policy == "Always" { None } else { self.inspect(&name).await? };
        if present.is_none() && policy == "Never" {
            let message = format!("Container image {wanted:?} is not present with pull policy of Never");
            return Err(Problem::new(NEVER_PULL, message));
        }
        let queued = Instant::now();
        let mut turn = None;
        if present.is_none() {
            turn = Some(self.kubelet().pulls.turn(&name).await);
            // Another pod may have pulled it meanwhile.
            present = if policy == "Always" { None } else { self.inspect(&name).await? };
        }
        let image = match present {
            Some(image) => {
                self.normal(Some(member), "Pulled", &format!("Container image {wanted:?} already present on machine"));
                image
            }
            None => self.pull(member, &name, &reference, queued).await?,
        };
        drop(turn);
        Ok(Outcome::Image(Image {
            wanted: wanted.into(),
            name: image.repo_tags.iter().find(|tag| tag.ends_with(&name)).cloned().unwrap_or(name),
            digest: image.repo_digests.first().unwrap_or(&image.id).clone(),
            id: image.id,
            uid: image.uid.map(|uid| uid.value),
            username: image.username,
        }))
    }

    async fn inspect(&self, name: &str) -> Result<Option<v1::Image>> {
        let failed = |error| Problem::new("ImageInspectError", format!("Failed to inspect image {name:?}: {error}"));
        self.runtime().image_status(name).await.map_err(failed)
    }

    async fn pull(
        &self,
        member: Member<'_>,
        name: &str,
        reference: &Reference<'_>,
        queued: Instant,
    ) -> Result<v1::Image> {
        let wanted = member.image();
        let mut credentials: Vec<_> =
            self.keyrings().await.iter().flat_map(|ring| ring.matching(reference)).map(Some).collect();
        if credentials.is_empty() {
            credentials.push(None);
        }
        self.normal(Some(member), "Pulling", &format!("Pulling image {wanted:?}"));
        let begun = Instant::now();
        let mut refusals = Vec::new();
        for auth in credentials {
            match self.runtime().pull_image(name, auth, None).await {
                Ok(id) => {
                    let Some(image) = self.inspect(&id).await? else { continue };
                    self.kubelet().metrics.image_pulled(begun.elapsed());
                    let [took, waited] = [begun, queued].map(|since| duration::display(since.elapsed()));
                    let message = format!(
                        "Successfully pulled image {wanted:?} in {took} ({waited} including waiting). Image size: {} bytes.",
                        image.size
                    );
                    self.normal(Some(member), "Pulled", &message);
                    return Ok(image);
                }
                Err(error) => refusals.push(error.message()),
            }
        }
        refusals.dedup();
        Err(Problem::new(PULL_FAILED, refusals.join("; ")))
    }

    /// The pod's pull secrets, and then the node's own credentials. A broken one does not keep the others from use.
    async fn keyrings(&self) -> Vec<Keyring> {
        let mut keyrings = Vec::new();
        for reference in self.spec.spec().image_pull_secrets.iter().flatten().filter(|it| !it.name.is_empty()) {
            let read = match self.context.sources.secret(&reference.name).await {
                Ok(Some(secret)) => Keyring::from_secret(&secret),
                Ok(None) => Err("it does not exist".into()),
                Err(error) => Err(error.to_string()),
            };
            match read {
                Ok(keyring) => keyrings.push(keyring),
                Err(why) => {
                    let message = format!("Unable to use the image pull secret {:?}: {why}", reference.name);
                    self.warning(None, "FailedToRetrieveImagePullSecret", &message);
                }
            }
        }
        for path in node_credential_files(&self.kubelet().root_dir) {
            match tokio::fs::read(&path).await.map(|bytes| Keyring::from_json(&bytes)) {
                Ok(Ok(keyring)) => keyrings.push(keyring),
                Ok(Err(why)) => tracing::warn!("ignoring {}: {why}", path.display()),
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
                Err(error) => tracing::warn!("ignoring {}: {error}", path.display()),
            }
        }
        keyrings
    }
}

fn node_credential_files(root_dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let of_user = std::env::home_dir().map(|home| home.join(".docker/config.json"));
    std::iter::once(root_dir.join("config.json")).chain(of_user)
}
