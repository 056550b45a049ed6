//! Lays the configuration file, its drop-ins and the flags over each other, in that order.

use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow};
use serde_json::{Value, json};

use super::flags::Flags;
use super::{Config, Options};
use crate::document::{self, Parsed};

/// The configuration's files, as they were at one moment.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Files {
    pub(super) main: Option<File>,
    pub(super) drop_ins: Vec<File>,
    /// Where a drop-in could appear.
    pub(super) folders: Vec<PathBuf>,
}

#[derive(Debug, PartialEq)]
pub(super) struct File {
    pub path: PathBuf,
    pub bytes: Vec<u8>,
}

impl Files {
    /// Blocks.
    pub(super) fn read(options: &Options) -> anyhow::Result<Self> {
        let mut files = Self { main: options.config.as_deref().map(File::read).transpose()?, ..Self::default() };
        let Some(folder) = &options.config_dir else { return Ok(files) };
        // Editors keep their drafts under hidden names.
        let is_visible = |it: &walkdir::DirEntry| it.depth() == 0 || !it.file_name().to_string_lossy().starts_with('.');
        for entry in walkdir::WalkDir::new(folder).sort_by_file_name().into_iter().filter_entry(is_visible) {
            let path = entry.with_context(|| format!("cannot list the drop-ins in {}", folder.display()))?.into_path();
            if path.is_dir() {
                files.folders.push(path);
            } else if path.extension().is_some_and(|extension| extension == "conf") {
                files.drop_ins.push(File::read(&path)?);
            }
        }
        Ok(files)
    }

    /// What is `unknown` is worded for a warning: a flag, or a setting with its file.
    pub(super) fn merge(&self, flags: &Flags) -> anyhow::Result<Parsed<Config>> {
        let (mut settings, mut unknown) = (json!({}), Vec::new());
        if let Some(main) = &self.main {
            main.lay_over(&mut settings, &mut unknown)?;
        }
        // A drop-in adds to the thresholds that are in force without it, also if those are the defaults.
        let had_default_thresholds = settings.get("evictionHard").is_none();
        for drop_in in &self.drop_ins {
            drop_in.lay_over(&mut settings, &mut unknown)?;
        }
        let is_overridden = flags.overrides.iter().any(|it| it.flag == "eviction-hard");
        if had_default_thresholds && settings.get("evictionHard").is_some() && !is_overridden {
            settings["mergeDefaultEvictionSettings"] = true.into();
        }
        for given in &flags.overrides {
            let mut alone = json!({});
            given.apply(&mut alone);
            if !typed(alone, "").with_context(|| format!("cannot use --{}", given.flag))?.unknown.is_empty() {
                unknown.push(format!("the flag --{}", given.flag));
            }
            given.apply(&mut settings);
        }
        unknown.extend(flags.without_effect.iter().map(|flag| format!("the flag --{flag}")));
        let value = typed(settings, "")?.value;
        value.validate().with_context(|| self.complaint())?;
        Ok(Parsed { value, unknown })
    }

    /// For a fault of the whole, which no single file need have.
    pub(super) fn complaint(&self) -> String {
        let paths: Vec<_> = self.all().map(|file| file.path.to_string_lossy()).collect();
        format!("cannot load the configuration {}", paths.join(", ")).trim_end().into()
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &File> {
        self.main.iter().chain(&self.drop_ins)
    }
}

impl File {
    fn read(path: &Path) -> anyhow::Result<Self> {
        let bytes = document::read(path).map_err(anyhow::Error::msg).with_context(|| complaint(path))?;
        Ok(Self { path: path.into(), bytes })
    }

    /// As a JSON merge patch: maps are merged, lists are replaced, and a null restores the default.
    fn lay_over(&self, settings: &mut Value, unknown: &mut Vec<String>) -> anyhow::Result<()> {
        let checked = self.settings().and_then(|own| {
            let mut alone = json!({});
            json_patch::merge(&mut alone, &own);
            let parsed = typed(alone, &String::from_utf8_lossy(&self.bytes))?;
            parsed.value.check_kind()?;
            Ok((own, parsed.unknown))
        });
        let (own, names) = checked.with_context(|| complaint(&self.path))?;
        unknown.extend(names.iter().map(|name| format!("the setting {name} in {}", self.path.display())));
        json_patch::merge(settings, &own);
        Ok(())
    }

    fn settings(&self) -> anyhow::Result<Value> {
        let mut settings = match keelson_conventions::decode_documents(&self.bytes)?.as_mut_slice() {
            [] => json!({}),
            [settings] if settings.is_object() => settings.take(),
            documents => {
                // kubeadm's file holds the configurations of several components.
                let own = documents.iter().find(|document| document["kind"] == "KubeletConfiguration");
                own.cloned().context("no document in it is a KubeletConfiguration")?
            }
        };
        if let Some(Value::String(path)) = settings.get_mut("staticPodPath").filter(|path| **path != "") {
            *path = self.path.parent().unwrap_or(Path::new("")).join(&*path).to_string_lossy().into();
        }
        Ok(settings)
    }
}

fn complaint(path: &Path) -> String {
    format!("cannot load the configuration {}", path.display())
}

fn typed(mut settings: Value, text: &str) -> anyhow::Result<Parsed<Config>> {
    // Generated files spell out every unset field with its zero value, which means "the default".
    if let Value::Object(settings) = &mut settings {
        settings.retain(|key, value| !(*value == "0s" || *value == "" && key != "resolvConf"));
    }
    document::parse(settings, text).map_err(|error| anyhow!(error))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::config::tests::{load, options};

    #[test]
    fn drop_ins_override_the_file_and_flags_override_both() {
        let main = "\u{feff}maxPods: 9\r\nport: 1\r\nclusterDNS: ['::1']\r\nkubeReserved: {cpu: '1', pid: '5'}\r\n";
        let first = "maxPods: 8\nclusterDNS: ['::2']\nkubeReserved: {memory: 1Gi, pid: null}\nport: 2";
        let config = json!(load(&[main, first, "maxPods: 7"], "--port=3").unwrap().value);
        assert_eq!(
            json!([config["maxPods"], config["port"], config["clusterDNS"], config["kubeReserved"]]),
            json!([7, 3, ["::2"], {"cpu": "1", "memory": "1Gi"}])
        );
    }

    #[test]
    fn only_a_drop_in_adds_to_the_default_thresholds() {
        let (own, flag) = ("evictionHard: {pid.available: 1%}", "--eviction-hard=pid.available<2%");
        for (files, flags, merged) in
            [(["", own], "", true), ([own, ""], "", false), ([own, own], "", false), (["", own], flag, false)]
        {
            assert_eq!(load(&files, flags).unwrap().value.node.merge_default_eviction_settings, merged, "{files:?}");
        }
    }

    #[test]
    fn whatever_has_no_effect_is_named() {
        let parsed = load(&["hairpinMode: none\nsyncFrequency: 0s", "crashLoopBackOff: {other: 1}"], "--v=2").unwrap();
        let expected = ["the setting hairpinMode in 0", "the setting crashLoopBackOff.other in 1", "the flag --v"];
        assert_eq!(parsed.unknown, expected);
    }

    #[test]
    fn a_bad_value_is_reported_with_its_file_name_and_line() {
        for (files, flags, expected) in [
            (["clusterDomain: a\nmaxPods: many\n", ""], "", "configuration 0: line 2: maxPods: "),
            (["", "maxPods: 1\nclusterDNS: [10.0.0.1, nowhere]\n"], "", "configuration 1: line 2: clusterDNS.1: "),
            (["", "kind: Pod\n"], "", "configuration 1: its kind is Pod"),
            (["", ""], "--port=70000", "cannot use --port: "),
            (["shutdownGracePeriod: 5s", "shutdownGracePeriodCriticalPods: 9s"], "", "configuration 0, 1: shutdown"),
        ] {
            let error = format!("{:#}", load(&files, flags).err().unwrap());
            assert!(error.contains(expected), "{error}");
        }
    }

    #[test]
    fn drop_ins_are_the_visible_conf_files_in_the_order_of_their_paths() {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("15")).unwrap();
        for name in ["20.conf", "10.conf", "15/a.conf", "30.conf.bak", ".40.conf"] {
            fs::write(folder.path().join(name), name).unwrap();
        }
        let files = Files::read(&options(&format!("--config-dir={}", folder.path().display())).unwrap()).unwrap();
        let names: Vec<_> = files.all().map(|file| String::from_utf8_lossy(&file.bytes)).collect();
        assert_eq!(names, ["10.conf", "15/a.conf", "20.conf"]);
        assert_eq!(files.folders, [folder.path().into(), folder.path().join("15")]);
    }
}
