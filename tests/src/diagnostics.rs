//! What to show when a cluster does not do what a test expects.

use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};

use crate::Cluster;
use crate::host::process::tail;
use crate::local::control_plane::{API_SERVER, CONTROLLER_MANAGER, ETCD, SCHEDULER};
use crate::local::node::{CONTAINERD, KUBELET};
use crate::product::SYSTEM_NAMESPACE;

impl Cluster {
    /// Nodes, pods, ledgers, the latest events, and the ends of our pods' and the kubelets' logs.
    pub async fn diagnostics(&self) -> String {
        let mut report = String::new();
        let mut section = |title: &str, text: &str, lines| {
            let _ = writeln!(report, "--- {title}\n{}", tail(text, lines));
        };
        let ledgers = r#"--output=jsonpath={range .items[*]}{.metadata.name} {.spec}{"\n"}{end}"#;
        for (kind, format) in [
            ("nodes", "--show-labels"),
            ("pods", "--output=wide"),
            ("gpunodes", ledgers),
            ("events", "--sort-by=.metadata.creationTimestamp"),
        ] {
            let answer =
                self.kubectl(&["get", kind, format, "--all-namespaces", "--request-timeout=5s"]).await;
            section(kind, &answer.unwrap_or_else(|error| error.to_string()), 60);
        }
        let plane = self.control_plane();
        for name in [ETCD, API_SERVER, SCHEDULER, CONTROLLER_MANAGER] {
            if plane.service_pid(name).is_none() {
                section(&format!("{name}, which is not running"), &plane.service_log(name), 10);
            }
        }
        for node in self.nodes() {
            for name in [KUBELET, CONTAINERD] {
                let (title, log) = (format!("{name} on {}", node.spec.name), node.machine.service_log(name));
                match log.split_once("\npanic: ") {
                    Some((_, trace)) => section(&format!("{title}, which panicked"), trace, 80),
                    None => section(&title, &log, 8),
                }
            }
        }
        for (pod, log) in self.product_logs() {
            section(&pod, &log, 30);
        }
        report
    }

    /// The logs of our pods, earlier runs included. They come from the nodes' files, so they need no API server.
    pub fn product_logs(&self) -> Vec<(String, String)> {
        let mut logs = Vec::new();
        for node in self.nodes() {
            for folder in entries(&node.machine.path("/var/log/pods")) {
                let name = folder.file_name().unwrap_or_default().to_string_lossy().into_owned();
                if let [SYSTEM_NAMESPACE, pod, _uid] = name.split('_').collect::<Vec<_>>()[..] {
                    let files = entries(&folder).into_iter().flat_map(|container| entries(&container));
                    let text: String = files.filter_map(|file| fs::read_to_string(file).ok()).collect();
                    // The runtime puts a time, a stream and a flag before each line.
                    let lines: Vec<_> = text.lines().filter_map(|line| line.splitn(4, ' ').nth(3)).collect();
                    logs.push((format!("{pod} on {}", node.spec.name), lines.join("\n")));
                }
            }
        }
        logs
    }
}

pub(crate) fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> =
        fs::read_dir(folder).into_iter().flatten().flatten().map(|it| it.path()).collect();
    paths.sort();
    paths
}
