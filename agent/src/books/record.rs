//! The agent's own record, on the node's disk. With it the agent restores a lost ledger, and remembers across its
//! restarts which of the kubelet's calls it has answered.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    path::{Path, PathBuf},
};

use anyhow::{Context, bail};
use serde::{Deserialize, Serialize};
use tracing::{error, warn};
use vramshare_shared::ledger::Reservation;

use crate::pods::Served;

const VERSION: u64 = 1;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    pub started: Vec<Reservation>,
    pub cordoned: BTreeSet<String>,
    /// By pod UID.
    pub answers: BTreeMap<String, Answers>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Answers {
    pub calls: BTreeMap<Served, usize>,
    pub refused: bool,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u64,
    #[serde(flatten)]
    content: T,
}

pub struct RecordFile {
    path: PathBuf,
    record: Record,
}

impl RecordFile {
    pub fn open(folder: &Path) -> anyhow::Result<Self> {
        fs::create_dir_all(folder)
            .with_context(|| format!("cannot create the state folder {}", folder.display()))?;
        let path = folder.join("record.json");
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Ok(Self { path, record: Record::default() });
            }
            bytes => bytes.with_context(|| format!("cannot read {}", path.display()))?,
        };
        if let Ok(Versioned { version, content: () }) = serde_json::from_slice(&bytes)
            && version > VERSION
        {
            bail!(
                "{} has format {version}, from a newer vramshare; run that release, or delete the file",
                path.display()
            );
        }
        let record = serde_json::from_slice(&bytes).map(|file: Versioned<Record>| file.content).unwrap_or_else(|error| {
            let aside = path.with_extension("damaged");
            warn!(%error, kept = %aside.display(), "the record is damaged; going by the ledger and the running pods");
            fs::rename(&path, aside).ok();
            Record::default()
        });
        Ok(Self { path, record })
    }

    pub fn get(&self) -> &Record {
        &self.record
    }

    /// The file is replaced whole, and not synced: a crash that loses it also ends every container that it
    /// describes. A full disk must not fail pods, so the record then lives on in memory.
    pub fn change(&mut self, change: impl FnOnce(&mut Record)) {
        let before = self.record.clone();
        change(&mut self.record);
        if self.record == before {
            return;
        }
        let draft = self.path.with_extension("new");
        let saved = serde_json::to_vec(&Versioned { version: VERSION, content: &self.record })
            .map_err(io::Error::from)
            .and_then(|bytes| fs::write(&draft, bytes))
            .and_then(|()| fs::rename(&draft, &self.path));
        if let Err(error) = saved {
            error!(path = %self.path.display(), %error, "cannot save the record");
        }
    }
}

#[cfg(test)]
mod tests {
    use vramshare_shared::Mib;

    use super::*;

    fn open_with(text: &str) -> (tempfile::TempDir, anyhow::Result<RecordFile>) {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("record.json"), text).unwrap();
        let file = RecordFile::open(folder.path());
        (folder, file)
    }

    #[test]
    fn format_1_opens_whole_and_survives_a_rewrite() {
        let (folder, file) = open_with(
            r#"{"version":1,"cordoned":["GPU-b"],"answers":{"u":{"calls":{"share":2,"aliyun":1},"refused":false}},
                "started":[{"id":"i","namespace":"n","cards":{"GPU-a":3072},"at":"2026-12-25T00:00:00.000000Z",
                            "pod":{"name":"p","uid":"u"},"uncounted":true}]}"#,
        );
        let mut file = file.unwrap();
        assert_eq!(file.get().started[0].on("GPU-a"), Mib::gib(3));
        assert_eq!(file.get().answers["u"].calls[&Served::Share], 2);
        file.change(|record| record.cordoned.extend(["GPU-c".into()]));
        assert_eq!(RecordFile::open(folder.path()).unwrap().get(), file.get());
    }

    #[test]
    fn a_damaged_record_is_set_aside_and_a_newer_one_is_left_alone() {
        let (folder, file) = open_with(r#"{"version":1,"star"#);
        assert_eq!(file.unwrap().get(), &Record::default());
        assert!(folder.path().join("record.damaged").exists());

        let (folder, file) = open_with(r#"{"version":2,"started":7}"#);
        assert!(file.err().unwrap().to_string().contains("newer vramshare"));
        assert!(folder.path().join("record.json").exists());
    }
}
