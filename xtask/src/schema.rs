//! Regenerates the table of facts about the built-in kinds, `apiserver-lite/schema/kinds.txt`.
//!
//! The facts come from the declarations of upstream's Go types. Its OpenAPI documents and protobuf definitions
//! would not do: neither says whether a field is a pointer, and that decides whether `0` is a value or an absence.

mod go;

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};

use go::{Declaration, Field, Name, Sources};

const HEADER: &str = "\
# Facts about the kinds of Kubernetes 1.34. Written by `cargo xtask schema`; do not edit.
# A struct:  NAME [kind=APIVERSION] [atomic]
# A field:   JSON-NAME PROTOBUF-NUMBER TYPE FLAGS...   (2.1 is field 1 of the struct inlined at 2)
";

/// The packages whose kinds are in the table, below `k8s.io`.
const PACKAGES: &[&str] = &[
    "api/admissionregistration/v1",
    "api/apps/v1",
    "api/authentication/v1",
    "api/authorization/v1",
    "api/autoscaling/v1",
    "api/autoscaling/v2",
    "api/batch/v1",
    "api/certificates/v1",
    "api/coordination/v1",
    "api/core/v1",
    "api/discovery/v1",
    "api/events/v1",
    "api/flowcontrol/v1",
    "api/networking/v1",
    "api/node/v1",
    "api/policy/v1",
    "api/rbac/v1",
    "api/scheduling/v1",
    "api/storage/v1",
    "apiextensions-apiserver/pkg/apis/apiextensions/v1",
    "kube-aggregator/pkg/apis/apiregistration/v1",
];

/// Types with a JSON form of their own, which the schema crate knows by name.
const OPAQUE: &[&str] = &[
    "FieldsV1",
    "IntOrString",
    "JSON",
    "JSONSchemaPropsOrArray",
    "JSONSchemaPropsOrBool",
    "JSONSchemaPropsOrStringArray",
    "MicroTime",
    "Quantity",
    "RawExtension",
    "Time",
];

#[derive(clap::Args, Debug)]
pub(crate) struct Options {
    /// A folder with the sources of k8s.io/api, apimachinery, apiextensions-apiserver and kube-aggregator, such as
    /// staging/src/k8s.io in a checkout of Kubernetes 1.34.
    sources: PathBuf,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let mut table = Table { sources: Sources::new(&options.sources), structs: BTreeMap::new() };
    for package in PACKAGES {
        let api_version = table.sources.api_version(package)?;
        for kind in table.sources.kinds(package)? {
            table.add_struct(&kind, Some(&api_version))?;
        }
    }
    table.add_struct(&Name::new("apimachinery/pkg/apis/meta/v1", "DeleteOptions"), Some("meta.k8s.io/v1"))?;

    let path = crate::shell::root().join("apiserver-lite/schema/kinds.txt");
    let text: String = table.structs.into_values().collect();
    std::fs::write(&path, format!("{HEADER}{text}")).with_context(|| format!("writing {}", path.display()))
}

struct Table {
    sources: Sources,
    /// The finished lines of each struct, by its short name.
    structs: BTreeMap<String, String>,
}

impl Table {
    fn add_struct(&mut self, name: &Name, api_version: Option<&str>) -> Result<()> {
        let short = name.short();
        // The name is claimed before the fields are walked, because a type may contain itself.
        self.structs.insert(short.clone(), String::new());
        let mut text = short.clone();
        if let Some(api_version) = api_version {
            write!(text, " kind={api_version}")?;
        }
        if let Declaration::Struct { atomic: true, .. } = self.sources.declaration(name)? {
            text.push_str(" atomic");
        }
        text.push('\n');
        let mut lines = Vec::new();
        self.add_fields(name, Some(""), &mut lines).with_context(|| format!("reading {short}"))?;
        lines.sort();
        self.structs.insert(short, text + &lines.concat());
        Ok(())
    }

    /// `prefix` is the protobuf path to an inlined struct; `None` for one that travels in the envelope.
    fn add_fields(&mut self, owner: &Name, prefix: Option<&str>, lines: &mut Vec<String>) -> Result<()> {
        let Declaration::Struct { fields, .. } = self.sources.declaration(owner)? else {
            anyhow::bail!("{} is not a struct", owner.short());
        };
        for field in &fields {
            let number = prefix.zip(field.protobuf_number()).map(|(prefix, number)| format!("{prefix}{number}"));
            match field.json_name() {
                "-" => {}
                "" => self.add_fields(&field.ty.name, number.map(|number| number + ".").as_deref(), lines)?,
                json => {
                    let ty = self.spell(&field.ty)?;
                    lines.push(format!(" {json} {} {ty}{}\n", number.as_deref().unwrap_or("0"), flags(field)));
                }
            }
        }
        Ok(())
    }

    /// Spells a type with its aliases resolved, and adds the struct that it ends in.
    fn spell(&mut self, ty: &go::Type) -> Result<String> {
        let name = &ty.name;
        let base = if name.package.is_empty() || OPAQUE.contains(&name.ident.as_str()) {
            name.ident.clone()
        } else if let Declaration::Alias(target) = self.sources.declaration(name)? {
            self.spell(&target)?
        } else {
            if !self.structs.contains_key(&name.short()) {
                self.add_struct(name, None)?;
            }
            name.short()
        };
        Ok(format!("{}{base}", ty.wrappers).replace("[]byte", "bytes"))
    }
}

fn flags(field: &Field) -> String {
    let has = |marker, value| field.markers(marker).any(|found| found == value);
    let strategy = |wanted| field.tag("patchStrategy").split(',').any(|strategy| strategy == wanted);
    let omitted = field.tag("json").contains(",omitempty");
    let keys = field.markers("listMapKey").collect::<Vec<_>>().join(",");
    let merge_key = field.tag("patchMergeKey");
    let default = field.markers("default").find(|value| value.starts_with('"')).map(|value| value.trim_matches('"'));
    let candidates = [
        (!omitted, "always".to_owned()),
        (has("required", "") || !omitted && !has("optional", ""), "required".to_owned()),
        (has("mapType", "atomic") || has("structType", "atomic"), "atomic".to_owned()),
        (has("listType", "set"), "set".to_owned()),
        (has("listType", "map"), format!("keys={keys}")),
        (strategy("merge"), if merge_key.is_empty() { "merge".to_owned() } else { format!("merge={merge_key}") }),
        (strategy("retainKeys"), "retainKeys".to_owned()),
        (strategy("replace"), "replace".to_owned()),
        (default.is_some(), format!("default={}", default.unwrap_or_default())),
    ];
    candidates.into_iter().filter(|(applies, _)| *applies).flat_map(|(_, flag)| [" ".to_owned(), flag]).collect()
}
