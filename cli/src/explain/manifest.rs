//! Reading manifests as people save them.

use std::{
    fs,
    io::stdin,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, bail};
use itertools::Itertools;
use serde_json::Value;

use crate::input::{MAX_BYTES, read_text};

/// Mappings, lists and scalars, in one file.
const MAX_VALUES: usize = 1_000_000;

pub fn read_all(paths: &[PathBuf]) -> Result<Vec<Value>> {
    let mut budget = MAX_BYTES;
    paths.iter().map(|path| read(path, &mut budget)).flatten_ok().collect()
}

/// The objects in a file, in a folder's files, or on standard input for `-`. See [`read_text`] for `budget`.
fn read(path: &Path, budget: &mut usize) -> Result<Vec<Value>> {
    let mut objects = || {
        if path.is_dir() {
            let files: Vec<PathBuf> = fs::read_dir(path)?.map_ok(|entry| entry.path()).try_collect()?;
            let is_manifest = |file: &PathBuf| {
                file.is_file()
                    && file.extension().is_some_and(|end| ["yaml", "yml", "json"].iter().any(|e| end == *e))
            };
            return files
                .into_iter()
                .filter(is_manifest)
                .sorted()
                .map(|file| read(&file, budget))
                .flatten_ok()
                .collect();
        }
        parse(&if path == "-" {
            read_text(stdin(), budget)
        } else {
            read_text(fs::File::open(path)?, budget)
        }?)
    };
    objects().with_context(|| format!("cannot read {}", path.display()))
}

/// JSON is YAML too.
fn parse(text: &str) -> Result<Vec<Value>> {
    // jq writes one object after another, with nothing between.
    let text = text.replace("\r\n", "\n").replace("}\n{", "}\n--- {");
    let budget = serde_saphyr::budget! { max_nodes: MAX_VALUES, max_events: 2 * MAX_VALUES, max_documents: MAX_VALUES };
    let options = serde_saphyr::options! { legacy_octal_numbers: true, with_snippet: false, budget: budget };
    let documents = serde_saphyr::from_multiple_with_options::<Value>(&text, options).map_err(|error| {
        match text.lines().position(|line| line.contains('\u{a0}')) {
            _ if matches!(error, serde_saphyr::Error::Budget { .. }) => {
                anyhow!("it has more than the limit of {MAX_VALUES} values, or is nested too deeply; pass a part of it ({error})")
            }
            // They come with text copied from a web page, and look like any other space.
            Some(at) => anyhow!("it is not valid YAML or JSON, and line {} has a no-break space: {error}", at + 1),
            None => anyhow!("it is not valid YAML or JSON: {error}"),
        }
    })?;
    let mut objects = Vec::new();
    for (number, document) in documents.into_iter().enumerate() {
        unpack(document, None, &mut objects).with_context(|| format!("document {}", number + 1))?;
    }
    Ok(objects)
}

/// The items of a `PodList` and its like name no kind of their own.
fn unpack(mut value: Value, implied: Option<&str>, objects: &mut Vec<Value>) -> Result<()> {
    let kind = value["kind"].as_str().or(implied).unwrap_or_default().to_owned();
    match value {
        Value::Null => {}
        Value::Array(items) => items.into_iter().try_for_each(|item| unpack(item, implied, objects))?,
        Value::Object(_) if kind.ends_with("List") && value.get("items").is_some() => {
            unpack(value["items"].take(), kind.strip_suffix("List"), objects)?;
        }
        Value::Object(_) if !kind.is_empty() => {
            value["kind"] = kind.into();
            objects.push(value);
        }
        _ => bail!("it is not a Kubernetes object, as it has no `kind`"),
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use vramshare_shared::request::{self, Spellings};

    use super::*;
    use crate::explain::workload;

    const JOB: &str = "kind: Job\nmetadata: {name: j}\nspec:\n  parallelism: 4\n  completions: 2\n  template:\n    \
        spec:\n      volumes: [{name: v, secret: {defaultMode: 0644}}]\n      containers:\n      - name: c\n        \
        resources:\n          limits:\n            aliyun.com/gpu-mem: 3 # GiB\n";

    fn found(bytes: &[u8]) -> Result<Vec<String>> {
        let workloads: Vec<_> = parse(&read_text(bytes, &mut { MAX_BYTES })?)?
            .iter()
            .map(|object| workload::of(object, "n"))
            .try_collect()?;
        let describe = |workload: vramshare_shared::explain::Workload| {
            let asked = request::read(&workload.pod, Spellings::default()).unwrap().unwrap();
            format!("{} x {}", workload.replicas.unwrap(), asked.request)
        };
        Ok(workloads.into_iter().flatten().map(describe).collect())
    }

    #[test]
    fn every_way_of_saving_a_job_gives_the_same_request() {
        let object = parse(JOB).unwrap().remove(0);
        let windows = format!("\u{feff}{}", JOB.replace('\n', "\r\n"));
        for bytes in [
            JOB.into(),
            JOB.replace("0644", "420.0").into(),
            windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            windows.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            format!("---\n# empty\n---\nkind: Service\n---\n{windows}---\n").into(),
            [b"# caf\xe9\n", JOB.as_bytes()].concat(),
            windows.into_bytes(),
            format!("{object:#}").replace("  ", "\t").into(),
            format!("{{\"kind\": \"Service\"}}\n{object}").into(),
            json!({"kind": "List", "items": [object]}).to_string().into(),
            json!({"kind": "JobList", "items": [{"spec": object["spec"]}]}).to_string().into(),
        ] {
            assert_eq!(found(&bytes).unwrap(), ["2 x 3 GiB on one card"], "{}", bytes.escape_ascii());
        }
    }

    #[test]
    fn a_file_that_kubernetes_would_refuse_is_refused_with_the_place() {
        let pod = "kind: Pod\nmetadata: {annotations: {vramshare.io/fraction: 0.5}}\nspec: {containers: [{name: c}]}";
        for (text, wanted) in [
            (pod, "put quotes around 0.5"),
            (
                "kind: Pod\nspec: {containers: [{env: [{name: A, value: 1}]}]}",
                "spec.containers[0].env[0].value",
            ),
            ("kind: Deployment\nspec: {replicas: -1}", "replicas is -1"),
            ("kind: Job\nspec: {}", "it has no containers"),
            ("kind: Service\n---\nhello", "document 2: it is not a Kubernetes object"),
            ("a: [\n", "not valid YAML"),
            ("k\0i\0n\0d\0", "it is not UTF-8 text"),
            (&["[", "]"].map(|bracket| bracket.repeat(100)).concat(), "nested too deeply"),
            ("kind: Pod\nspec:\u{a0}\n  a: b", "line 2 has a no-break space"),
            ("apiVersion: v1\nkind: pod\nspec: {containers: []}", "its kind must be Pod"),
        ] {
            let error = format!("{:#}", found(text.as_bytes()).unwrap_err());
            assert!(error.contains(wanted), "{error}");
        }
    }
}
