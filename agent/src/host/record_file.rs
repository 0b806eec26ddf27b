//! The [`Record`] on the node's disk.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use anyhow::{Context, bail};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::state::Record;

/// Raised only for a change that an earlier release would misread, since that release then refuses to start.
const VERSION: u64 = 1;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u64,
    #[serde(flatten)]
    content: T,
}

pub struct RecordFile {
    path: PathBuf,
    /// With whether the file has it.
    record: Mutex<(Record, bool)>,
}

impl RecordFile {
    pub fn open(folder: &Path) -> anyhow::Result<Self> {
        let path = folder.join("record.json");
        let record = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Record::default(),
            bytes => parse(&path, &bytes.with_context(|| format!("cannot read {}", path.display()))?)?,
        };
        Ok(Self { path, record: Mutex::new((record, true)) })
    }

    pub fn read<T>(&self, read: impl FnOnce(&Record) -> T) -> T {
        read(&self.record.lock().0)
    }

    /// A full disk must not fail pods, so the record then lives on in memory, and [`Self::check`] reports it.
    pub fn change(&self, change: impl FnOnce(&mut Record)) {
        let (record, is_saved) = &mut *self.record.lock();
        let before = record.clone();
        change(record);
        if *record != before {
            *is_saved = self.write_draft(record).and_then(|draft| fs::rename(draft, &self.path)).is_ok();
        }
    }

    /// Saves what is unsaved or has been removed, or else tries whether it could. Returns why it cannot, and the fix.
    pub fn check(&self) -> Option<String> {
        let (record, is_saved) = &mut *self.record.lock();
        *is_saved &= self.path.exists();
        let finish = |draft| if *is_saved { fs::remove_file(draft) } else { fs::rename(draft, &self.path) };
        let result = self.write_draft(record).and_then(finish);
        *is_saved |= result.is_ok();
        result.err().map(|error| {
            format!(
                "the agent cannot write to its state folder ({}), so a restart would lose its record; free space in \
                 the node's folder agent.stateDir, or make it writable",
                error.kind()
            )
        })
    }

    /// It is not synced: a crash that loses the record also ends every container that it describes.
    fn write_draft(&self, record: &Record) -> io::Result<PathBuf> {
        let draft = self.path.with_extension("new");
        fs::write(&draft, serde_json::to_vec(&Versioned { version: VERSION, content: record })?)?;
        Ok(draft)
    }
}

fn parse(path: &Path, bytes: &[u8]) -> anyhow::Result<Record> {
    if let Ok(Versioned { version, content: () }) = serde_json::from_slice(bytes)
        && version > VERSION
    {
        bail!(
            "{} has format {version}, from a newer vramshare; run that release, or delete the file",
            path.display()
        );
    }
    Ok(serde_json::from_slice(bytes).map(|file: Versioned<Record>| file.content).unwrap_or_else(|error| {
        let aside = path.with_extension("damaged");
        warn!(%error, kept = %aside.display(), "the record is damaged; going by the ledger and the running pods");
        fs::rename(path, aside).ok();
        Record::default()
    }))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::state::Served;

    const RELEASED: [&str; 4] = [
        include_str!("../../../tests/fixtures/e1b1850/record-a.json"),
        include_str!("../../../tests/fixtures/e1b1850/record-b.json"),
        include_str!("../../../tests/fixtures/789b355/record-a.json"),
        include_str!("../../../tests/fixtures/789b355/record-b.json"),
    ];

    fn open_with(text: &str) -> (tempfile::TempDir, anyhow::Result<RecordFile>) {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("record.json"), text).unwrap();
        let file = RecordFile::open(folder.path());
        (folder, file)
    }

    /// The file after a change, and another that undoes it.
    fn rewritten(text: &str) -> Value {
        let (folder, file) = open_with(text);
        let file = file.unwrap();
        file.change(|record| record.cordoned.extend(["GPU-new".into()]));
        file.change(|record| _ = record.cordoned.remove("GPU-new"));
        serde_json::from_slice(&fs::read(folder.path().join("record.json")).unwrap()).unwrap()
    }

    #[test]
    fn the_released_record_opens_whole() {
        for text in RELEASED {
            assert_eq!(rewritten(text), serde_json::from_str::<Value>(text).unwrap());
        }
        let record = open_with(RELEASED[0]).1.unwrap().read(Record::clone);
        assert_eq!(record.started.iter().map(|held| held.total().get()).collect::<Vec<_>>(), [4096, 7680]);
        assert_eq!(record.answers_to(record.started[0].uid().unwrap()).count(Served::Aliyun), 3);
        assert!(record.unknown.is_empty() && record.started.iter().all(|held| held.unknown.is_empty()));
    }

    #[test]
    fn a_newer_releases_fields_survive_a_rewrite() {
        let mut stored: Value = serde_json::from_str(RELEASED[0]).unwrap();
        stored["proofs"] = json!({"580.1": true});
        stored["started"][0]["bandwidth"] = 30.into();
        stored["answers"]["u"] = json!({"calls": {"nvidia": 1}, "refused": false, "slots": [1]});
        assert_eq!(rewritten(&stored.to_string()), stored);
    }

    #[test]
    fn a_damaged_record_is_set_aside_and_a_newer_one_is_left_alone() {
        let (folder, file) = open_with(r#"{"version":1,"star"#);
        assert_eq!(file.unwrap().read(Record::clone), Record::default());
        assert!(folder.path().join("record.damaged").exists());

        let (folder, file) = open_with(r#"{"version":2,"started":7}"#);
        assert!(file.err().unwrap().to_string().contains("newer vramshare"));
        assert!(folder.path().join("record.json").exists());
    }

    #[test]
    fn a_folder_that_cannot_be_written_is_reported_and_caught_up_with() {
        let (folder, file) = open_with(RELEASED[1]);
        let (file, draft) = (file.unwrap(), folder.path().join("record.new"));
        assert_eq!(file.check(), None);
        fs::create_dir(&draft).unwrap();
        file.change(|record| record.cordoned.clear());
        assert!(file.check().unwrap().contains("cannot write to its state folder"));
        fs::remove_dir(&draft).unwrap();
        assert_eq!(file.check(), None);
        assert!(RecordFile::open(folder.path()).unwrap().read(|record| record.cordoned.is_empty()));
    }
}
