//! Other projects' gangs, read as our groups. A pod names its gang, and mostly another object has the size.

use std::fmt;

use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};

use super::{Source, Spellings};
use crate::{api::Group, text::quote};

pub const JOB_SET: &str = "jobset.sigs.k8s.io/jobset-name";
pub const REPLICATED_JOB: &str = "jobset.sigs.k8s.io/replicatedjob-name";
const COSCHEDULING: &str = "scheduling.x-k8s.io/pod-group";
const VOLCANO: [&str; 2] = ["scheduling.k8s.io/group-name", "scheduling.volcano.sh/group-name"];
const YUNIKORN: [&str; 2] = ["yunikorn.apache.org/task-group-name", "yunikorn.apache.org/task-groups"];
const RAY: [&str; 3] = ["ray.io/cluster", "ray.io/group", "ray.io/worker-group-replica-name"];

#[derive(Clone, Debug, PartialEq)]
pub struct Gang {
    kind: Kind,
    /// That of the object that has its size.
    pub name: String,
}

#[derive(Clone, Debug, PartialEq)]
enum Kind {
    /// With the versions of its API, the newest first.
    PodGroup(&'static [&'static str]),
    JobSet {
        jobs: String,
    },
    /// One replica of a worker group that has several hosts.
    RayCluster {
        workers: String,
        replica: String,
    },
    /// YuniKorn's, whose size is on the pod.
    TaskGroup {
        size: Option<u64>,
    },
}

impl Gang {
    pub fn of(pod: &Pod) -> Option<Self> {
        let Source { spec, labels, annotations } = Source::of(pod)?;
        let gang = |name: &String, kind| Some(Self { kind, name: name.clone() });
        let of_kubernetes =
            &["scheduling.k8s.io/v1beta1", "scheduling.k8s.io/v1alpha3", "scheduling.k8s.io/v1alpha2"];
        let task_group = || {
            let [own, all] = YUNIKORN.map(|key| annotations.get(key));
            let (own, all) = (own?, serde_json::from_str::<Value>(all?).ok()?);
            let size = named(&all, "name", own)["minMember"].as_u64();
            gang(&format!("{}-{own}", labels.get("applicationId")?), Kind::TaskGroup { size })
        };
        let hosts = || {
            let [cluster, workers, replica] = RAY.map(|key| labels.get(key));
            gang(cluster?, Kind::RayCluster { workers: workers?.clone(), replica: replica?.clone() })
        };
        let own = spec.scheduling_group.as_ref().and_then(|group| group.pod_group_name.as_ref());
        own.and_then(|name| gang(name, Kind::PodGroup(of_kubernetes)))
            .or_else(|| gang(labels.get(COSCHEDULING)?, Kind::PodGroup(&["scheduling.x-k8s.io/v1alpha1"])))
            .or_else(|| {
                gang(
                    VOLCANO.iter().find_map(|key| annotations.get(*key))?,
                    Kind::PodGroup(&["scheduling.volcano.sh/v1beta1"]),
                )
            })
            .or_else(task_group)
            .or_else(|| {
                gang(labels.get(JOB_SET)?, Kind::JobSet { jobs: labels.get(REPLICATED_JOB)?.clone() })
            })
            .or_else(hosts)
    }

    pub fn kind(&self) -> &'static str {
        match self.kind {
            Kind::PodGroup(_) => "PodGroup",
            Kind::JobSet { .. } => "JobSet",
            Kind::RayCluster { .. } => "RayCluster",
            Kind::TaskGroup { .. } => "task group",
        }
    }

    /// Whether its size also counts the pods that ask for no GPU.
    pub fn counts_all_pods(&self) -> bool {
        matches!(self.kind, Kind::PodGroup(_))
    }

    /// Where the API server may have the object with its size.
    pub fn paths(&self, namespace: &str) -> Vec<String> {
        let (versions, plural) = match self.kind {
            Kind::PodGroup(versions) => (versions, "podgroups"),
            Kind::JobSet { .. } => (&["jobset.x-k8s.io/v1alpha2"][..], "jobsets"),
            Kind::RayCluster { .. } => (&["ray.io/v1"][..], "rayclusters"),
            Kind::TaskGroup { .. } => (&[][..], ""),
        };
        // The name is a user's text, and must not lead to another object.
        let name = &self.name;
        let is_a_name = name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.len() <= 253
            && name.bytes().all(|b| b.is_ascii_alphanumeric() || b"-.".contains(&b));
        let paths =
            versions.iter().map(|version| format!("/apis/{version}/namespaces/{namespace}/{plural}/{name}"));
        paths.filter(|_| is_a_name).collect()
    }

    /// `object` is null if it was not found. An error says why the pod is in no group, though it should be.
    pub fn group(&self, object: &Value, spellings: Spellings) -> Result<Option<Group>, String> {
        let (spec, mut name) = (&object["spec"], self.name.clone());
        let size = match &self.kind {
            Kind::TaskGroup { size } => *size,
            _ if object.is_null() => return Err(format!("{self} was not found; create it before its pods")),
            Kind::PodGroup(_) => {
                spec["minMember"].as_u64().or(spec["schedulingPolicy"]["gang"]["minCount"].as_u64())
            }
            Kind::RayCluster { workers, replica } => {
                name = format!("{name}-{replica}");
                named(&spec["workerGroupSpecs"], "groupName", workers)["numOfHosts"].as_u64()
            }
            Kind::JobSet { jobs: own } => {
                let mut all: Vec<_> =
                    items(&spec["replicatedJobs"]).filter(|jobs| shares(jobs, spellings)).collect();
                // Jobs that start after others would keep those waiting for ever.
                if spec["startupPolicy"]["startupPolicyOrder"] == "InOrder"
                    || all.iter().any(|it| it["dependsOn"][0].is_object())
                {
                    name = format!("{name}-{own}");
                    all.retain(|jobs| jobs["name"] == **own);
                }
                all.into_iter().map(ranks).try_fold(0u64, |sum, ranks| Some(sum.saturating_add(ranks?)))
            }
        };
        let Some(size) = size.filter(|size| *size > 1) else { return Ok(None) };
        if size > Group::MAX_SIZE.into() {
            return Err(format!("{self} has {size} pods, and a group has at most {}", Group::MAX_SIZE));
        }
        Ok(Some(Group { counts_all_pods: self.counts_all_pods(), ..Group::new(name, size as u32) }))
    }
}

impl fmt::Display for Gang {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind(), quote(&self.name))
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn named<'a>(list: &'a Value, key: &str, name: &str) -> &'a Value {
    items(list).find(|item| item[key] == name).unwrap_or(&Value::Null)
}

fn shares(jobs: &Value, spellings: Spellings) -> bool {
    let template = &jobs["template"]["spec"]["template"];
    let pod = serde_json::from_value(
        json!({"metadata": template.get("metadata").unwrap_or(&json!({})), "spec": template["spec"]}),
    );
    pod.is_ok_and(|pod| super::read(&pod, spellings) != Ok(None))
}

/// `None` for Jobs that work through more completions than they have pods, and so need not run together.
fn ranks(jobs: &Value) -> Option<u64> {
    let spec = &jobs["template"]["spec"];
    let at_once = spec["parallelism"].as_u64().unwrap_or(1);
    let each = Some(spec["completions"].as_u64().unwrap_or(at_once)).filter(|all| *all <= at_once)?;
    Some(each.saturating_mul(jobs["replicas"].as_u64().unwrap_or(1)))
}
