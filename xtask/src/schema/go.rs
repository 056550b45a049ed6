//! Reads type declarations from Go source. It relies on `gofmt`'s layout: one declaration or field a line.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// A type's package below `k8s.io` (empty for Go's own types) and its identifier.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Name {
    pub(super) package: String,
    pub(super) ident: String,
}

impl Name {
    pub(super) fn new(package: &str, ident: &str) -> Self {
        Self { package: package.to_owned(), ident: ident.to_owned() }
    }

    /// As in `core.v1.Pod`.
    pub(super) fn short(&self) -> String {
        let mut folders = self.package.rsplit('/');
        let (version, group) = (folders.next().unwrap_or_default(), folders.next().unwrap_or_default());
        format!("{group}.{version}.{}", self.ident)
    }
}

#[derive(Clone, Debug)]
pub(super) struct Type {
    /// Any run of `*`, `[]` and `{}`, the last for a map.
    pub(super) wrappers: String,
    pub(super) name: Name,
}

#[derive(Clone, Debug)]
pub(super) struct Field {
    pub(super) ty: Type,
    tags: String,
    markers: Vec<String>,
}

impl Field {
    pub(super) fn tag(&self, key: &str) -> &str {
        let value = self.tags.split(' ').find_map(|tag| tag.strip_prefix(key)?.strip_prefix(':'));
        value.unwrap_or_default().trim_matches('"')
    }

    /// Empty for an inlined struct.
    pub(super) fn json_name(&self) -> &str {
        self.tag("json").split(',').next().unwrap_or_default()
    }

    pub(super) fn protobuf_number(&self) -> Option<&str> {
        self.tag("protobuf").split(',').nth(1)
    }

    /// The values of the `// +key=value` comments above the field.
    pub(super) fn markers<'a>(&'a self, key: &'a str) -> impl Iterator<Item = &'a str> {
        let pairs = self.markers.iter().map(|marker| marker.split_once('=').unwrap_or((marker, "")));
        pairs.filter(move |(found, _)| *found == key).map(|(_, value)| value)
    }
}

#[derive(Clone, Debug)]
pub(super) enum Declaration {
    Struct { atomic: bool, fields: Vec<Field> },
    Alias(Type),
}

#[derive(Default)]
struct Package {
    group: String,
    declarations: BTreeMap<String, Declaration>,
}

/// Packages, each read when first needed.
pub(super) struct Sources {
    root: PathBuf,
    packages: BTreeMap<String, Package>,
}

impl Sources {
    pub(super) fn new(root: &Path) -> Self {
        Self { root: root.to_owned(), packages: BTreeMap::new() }
    }

    pub(super) fn api_version(&mut self, package: &str) -> Result<String> {
        let version = package.rsplit('/').next().unwrap_or_default();
        Ok(format!("{}/{version}", self.package(package)?.group).trim_start_matches('/').to_owned())
    }

    /// The structs that have both type and object metadata.
    pub(super) fn kinds(&mut self, package: &str) -> Result<Vec<Name>> {
        let is_kind = |declaration: &Declaration| match declaration {
            Declaration::Struct { fields, .. } => {
                ["TypeMeta", "ObjectMeta"].iter().all(|meta| fields.iter().any(|field| field.ty.name.ident == *meta))
            }
            Declaration::Alias(_) => false,
        };
        let declarations = self.package(package)?.declarations.iter();
        Ok(declarations.filter(|(_, found)| is_kind(found)).map(|(ident, _)| Name::new(package, ident)).collect())
    }

    pub(super) fn declaration(&mut self, name: &Name) -> Result<Declaration> {
        let found = self.package(&name.package)?.declarations.get(&name.ident);
        found.cloned().with_context(|| format!("{} does not declare {}", name.package, name.ident))
    }

    fn package(&mut self, path: &str) -> Result<&Package> {
        if !self.packages.contains_key(path) {
            let folder = self.root.join(path);
            let mut package = Package::default();
            for entry in std::fs::read_dir(&folder).with_context(|| format!("listing {}", folder.display()))? {
                let file = entry?.path();
                let name = file.file_name().unwrap_or_default().to_string_lossy();
                if name.ends_with(".go") && !name.ends_with("_test.go") && !name.contains("generated") {
                    let text = std::fs::read_to_string(&file).with_context(|| format!("reading {}", file.display()))?;
                    package.read(path, &text);
                }
            }
            self.packages.insert(path.to_owned(), package);
        }
        Ok(&self.packages[path])
    }
}

impl Package {
    fn read(&mut self, path: &str, text: &str) {
        let mut imports = BTreeMap::from([("", path)]);
        let mut markers = Vec::new();
        let mut open: Option<&str> = None;
        for line in text.lines().map(str::trim).filter(|line| !line.is_empty()) {
            if let Some(comment) = line.strip_prefix("//") {
                markers.extend(comment.trim().strip_prefix('+').map(str::to_owned));
                continue;
            }
            let markers = std::mem::take(&mut markers);
            let (code, tags) = line.split_once('`').unwrap_or((line, ""));
            let words: Vec<_> = code.split_whitespace().take_while(|word| !word.starts_with("//")).collect();
            match (open, words.as_slice()) {
                (Some(_), ["}"]) => open = None,
                (Some(owner), [.., ty]) if !tags.is_empty() => {
                    let tags = tags.split('`').next().unwrap_or_default().to_owned();
                    if let Some(Declaration::Struct { fields, .. }) = self.declarations.get_mut(owner) {
                        fields.push(Field { ty: read_type(ty, &imports), tags, markers });
                    }
                }
                (None, ["type", ident, "struct" | "struct{}", rest @ ..]) => {
                    let atomic = markers.iter().any(|marker| marker == "structType=atomic");
                    self.declarations.insert((*ident).to_owned(), Declaration::Struct { atomic, fields: Vec::new() });
                    open = (rest == ["{"]).then_some(*ident);
                }
                (None, ["type", ident, ty] | ["type", ident, "=", ty]) => {
                    self.declarations.insert((*ident).to_owned(), Declaration::Alias(read_type(ty, &imports)));
                }
                (None, [.., "GroupName", "=", group]) => group.trim_matches('"').clone_into(&mut self.group),
                (None, [alias @ .., import]) if import.starts_with("\"k8s.io/") => {
                    let import = import.trim_matches('"').trim_start_matches("k8s.io/");
                    let alias = alias.last().copied().filter(|alias| *alias != "import");
                    imports.insert(alias.or(import.rsplit('/').next()).unwrap_or_default(), import);
                }
                _ => {}
            }
        }
    }
}

fn read_type(mut text: &str, imports: &BTreeMap<&str, &str>) -> Type {
    let mut wrappers = String::new();
    loop {
        let map = text.strip_prefix("map[").and_then(|rest| rest.split_once(']')).map(|(_, rest)| ("{}", rest));
        let other = || ["*", "[]"].into_iter().find_map(|wrapper| Some((wrapper, text.strip_prefix(wrapper)?)));
        let Some((wrapper, rest)) = map.or_else(other) else { break };
        wrappers.push_str(wrapper);
        text = rest;
    }
    let (alias, ident) = text.split_once('.').unwrap_or(("", text));
    let package = if ident.starts_with(char::is_lowercase) { "" } else { imports.get(alias).unwrap_or(&alias) };
    Type { wrappers, name: Name::new(package, ident) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_keeps_its_wrappers_package_tags_and_markers() {
        let source = r#"
            import (
                corev1 "k8s.io/api/core/v1"
            )
            // +structType=atomic
            type Thing struct {
                // +listMapKey=a
                // +listMapKey=b
                Parts map[Key][]*corev1.Part `json:"parts,omitempty" protobuf:"bytes,7,rep"` // trailing
            }
        "#;
        let mut package = Package::default();
        package.read("api/things/v1", source);
        let Declaration::Struct { atomic: true, fields } = &package.declarations["Thing"] else { panic!("not atomic") };
        let [field] = fields.as_slice() else { panic!("not one field") };
        assert_eq!((field.ty.wrappers.as_str(), field.ty.name.short().as_str()), ("{}[]*", "core.v1.Part"));
        assert_eq!((field.json_name(), field.protobuf_number()), ("parts", Some("7")));
        assert_eq!(field.markers("listMapKey").collect::<Vec<_>>(), ["a", "b"]);
    }
}
