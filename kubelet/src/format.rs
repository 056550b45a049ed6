//! The version of what the kubelet keeps on a node: its root folder, and its labels and annotations in the runtime.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, ensure};

/// Raise it with any change that an earlier release would misread, since that release removes what it does not know.
const FORMAT: u32 = 1;
const MARK: &str = "keelson-format";

/// Refuses the state of a later release, and otherwise marks it as this one's. State without a mark has format 1.
pub(crate) fn claim(root_dir: &Path) -> anyhow::Result<()> {
    let (mark, draft) = (root_dir.join(MARK), root_dir.join(MARK).with_extension("new"));
    match fs::read_to_string(&mark) {
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        read => {
            let found = read.with_context(|| format!("cannot read {}", mark.display()))?;
            // A loss of power just after the first start can leave the mark empty.
            if !found.is_empty() {
                ensure!(
                    found.trim().parse() == Ok(FORMAT),
                    "{} says that the node's state has format {:?}, and this release reads only format {FORMAT}",
                    mark.display(),
                    found.trim()
                );
                return Ok(());
            }
        }
    }
    let write = || {
        fs::create_dir_all(root_dir)?;
        fs::write(&draft, format!("{FORMAT}\n"))?;
        fs::rename(&draft, &mark)
    };
    // On a full disk the kubelet must start all the same, to evict pods.
    write().unwrap_or_else(|error| tracing::warn!("cannot write {}: {error}", mark.display()));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_format_is_refused_by_name_and_left_as_it_is() {
        let root = tempfile::tempdir().unwrap();
        claim(root.path()).unwrap();
        assert_eq!(fs::read_to_string(root.path().join(MARK)).unwrap(), "1\n");
        claim(root.path()).unwrap();

        fs::write(root.path().join(MARK), "2\n").unwrap();
        let message = claim(root.path()).unwrap_err().to_string();
        assert!(message.contains(MARK) && message.contains("format \"2\""), "{message}");
        assert_eq!(fs::read_to_string(root.path().join(MARK)).unwrap(), "2\n");
    }
}
