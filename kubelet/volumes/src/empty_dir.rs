//! Scratch volumes, on disk or in memory.

use std::fs;
use std::path::Path;

use k8s_openapi::api::core::v1::{Container, EmptyDirVolumeSource, PodSpec, ResourceRequirements};
use keelson_conventions::{Quantity, Resources, pod_limits, pod_requests};
use nix::mount::{MsFlags, mount};

use crate::Backing;
use crate::atomic::set_access;
use crate::error::{At, Error, Result};
use crate::layout::{create_dirs, is_own_file_system};

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Medium {
    Disk,
    Memory { bytes: Option<i64> },
    HugePages { page_bytes: i64 },
}

impl Medium {
    pub(crate) fn of(source: &EmptyDirVolumeSource, spec: &PodSpec, allocatable: &Resources) -> Result<Self> {
        match source.medium.as_deref().unwrap_or_default() {
            "" => Ok(Self::Disk),
            "Memory" => {
                let own = source.size_limit.as_ref().and_then(|limit| Quantity::try_from(limit).ok());
                let bounds = [own, pod_memory_limit(spec), Some(allocatable.amount("memory"))];
                let bytes = bounds.into_iter().flatten().map(|bound| bound.value()).filter(|bytes| *bytes > 0).min();
                Ok(Self::Memory { bytes })
            }
            medium if medium == "HugePages" || medium.starts_with("HugePages-") => huge_pages(medium, spec),
            medium => Err(Error::Unsupported(format!("the emptyDir medium {medium:?}"))),
        }
    }

    pub(crate) fn backing(&self) -> Backing {
        if *self == Self::Disk { Backing::DiskScratch } else { Backing::MemoryScratch }
    }

    /// Leaves a volume that exists as its containers have made it.
    pub(crate) fn create(&self, path: &Path, group: Option<u32>) -> Result<()> {
        let (file_system, size) = match self {
            Self::Disk if path.exists() => return Ok(()),
            Self::Disk => {
                // Under another name at first, so that a crash cannot leave it with the wrong mode.
                let draft = path.with_added_extension("new");
                create_dirs(&draft)?;
                set_access(&draft, 0o777, group)?;
                return fs::rename(&draft, path).at("create", path);
            }
            Self::Memory { bytes } => ("tmpfs", bytes.map(|bytes| format!(",size={bytes}")).unwrap_or_default()),
            Self::HugePages { page_bytes } => ("hugetlbfs", format!(",pagesize={page_bytes}")),
        };
        create_dirs(path)?;
        if is_own_file_system(path)? {
            return Ok(());
        }
        let access = group.map_or("mode=1777".into(), |group| format!("mode=3777,gid={group}"));
        mount(Some(file_system), path, Some(file_system), MsFlags::empty(), Some((access + &size).as_str()))
            .at("mount memory on", path)
    }
}

/// A pod is capped only if it has a limit of its own, or every container has one.
fn pod_memory_limit(spec: &PodSpec) -> Option<Quantity> {
    let is_set =
        |it: Option<&ResourceRequirements>| it.is_some_and(|it| it.limits.iter().any(|it| it.contains_key("memory")));
    let is_limited = |container: &Container| is_set(container.resources.as_ref());
    let mut containers = spec.containers.iter().chain(spec.init_containers.iter().flatten());
    (is_set(spec.resources.as_ref()) || containers.all(is_limited)).then(|| pod_limits(spec).amount("memory"))
}

fn huge_pages(medium: &str, spec: &PodSpec) -> Result<Medium> {
    let named = medium.strip_prefix("HugePages-").map(|size| size.parse::<Quantity>().ok());
    let requests = pod_requests(spec);
    let sizes = requests.keys().filter_map(|name| name.strip_prefix("hugepages-")?.parse::<Quantity>().ok());
    match sizes.filter(|size| named.is_none_or(|named| named == Some(*size))).collect::<Vec<_>>()[..] {
        [size] => Ok(Medium::HugePages { page_bytes: size.value() }),
        _ => Err(Error::Invalid(format!("the medium {medium} must match exactly one size that the pod requests"))),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::from_json;

    #[test]
    fn a_memory_volume_is_as_small_as_its_tightest_bound() {
        let allocatable = [("memory".to_owned(), Quantity::from_bytes(900))].into_iter().collect();
        let (limited, free) = (json!({"name": "a", "resources": {"limits": {"memory": "500"}}}), json!({"name": "b"}));
        for (size_limit, containers, bytes) in [
            (json!("100"), json!([limited]), 100),
            (json!(null), json!([limited]), 500),
            (json!(null), json!([limited, free]), 900),
            (json!("0"), json!([free]), 900),
        ] {
            let source = from_json(json!({"medium": "Memory", "sizeLimit": size_limit}));
            let medium = Medium::of(&source, &from_json(json!({"containers": containers})), &allocatable).unwrap();
            assert_eq!(medium, Medium::Memory { bytes: Some(bytes) });
        }
    }
}
