//! A real Kubernetes with simulated cards, for tests and for `cargo dev`.
//!
//! Describe a cluster with a [`ClusterSpec`], then take a turn on a [shared](ClusterSpec::shared) one or
//! [start](ClusterSpec::start) your own. `tests/README.md` has an example.

pub mod bench;
pub mod chaos;
mod cluster;
mod container;
mod diagnostics;
mod faults;
pub mod hardware;
pub mod host;
pub mod local;
mod namespace;
mod notebook;
mod pod;
mod pool;
mod product;
mod rig;
mod scattered;
mod spec;
mod upgrade;
mod volume;
pub mod wait;

pub use cluster::Cluster;
pub use faults::Component;
pub use host::cache::{DEFAULT_KUBERNETES, OLDEST_KUBERNETES};
pub use host::image::{GPU_WORKLOAD_IMAGE, IDLE, WORKLOAD_IMAGE};
pub use host::process::{run, run_with_input};
pub use local::machine::Machine;
pub use local::node::{DRIVER_ROOT, Node};
pub use namespace::Namespace;
pub use nix::sys::signal::Signal;
pub use pod::{PodExt, TestPod};
pub use product::{RELEASE, SYSTEM_NAMESPACE};
pub use rig::Rig;
pub use spec::{ClusterSpec, ENABLED_LABEL, NodeSpec, POOL_LABEL};
