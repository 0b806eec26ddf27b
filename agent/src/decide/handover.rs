//! Giving a container its cards, in the way that the node's runtime understands.

use std::collections::HashMap;

use itertools::Itertools;
use vramshare_shared::{api::Card, names::env};

use crate::proto::device_plugin::{CdiDevice, ContainerAllocateResponse, DeviceSpec, Mount};

/// NVIDIA's runtime reads the names in this folder as the cards to inject.
const MOUNT_FOLDER: &str = "/var/run/nvidia-container-devices";
/// For devices of this kind NVIDIA's runtime needs no CDI spec on the node.
const JIT_KIND: &str = "runtime.nvidia.com/gpu";
/// CUDA needs all but the last.
pub const CONTROL_FILES: [&str; 3] = ["nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"];

/// What holds a container to its share, in every mode.
#[derive(Default)]
pub struct Enforced {
    pub is_capped: bool,
    /// Whether the container can borrow and be resized.
    pub can_stretch: bool,
    pub mounts: Vec<Mount>,
    pub variables: Vec<(String, String)>,
}

#[derive(clap::Args, Clone, Debug)]
pub struct Handover {
    /// How containers get their cards.
    #[arg(long = "handover", value_enum, default_value_t = Mode::Env)]
    mode: Mode,
    /// The kind of the CDI devices, which must be named by UUID.
    #[arg(long, default_value = "nvidia.com/gpu")]
    cdi_kind: String,
    /// Name the device files to the kubelet in every mode, so that a reload of systemd does not take them away.
    #[arg(long)]
    pass_device_specs: bool,
    /// For device-nodes: the host folder to mount at /usr/local/nvidia.
    #[arg(long)]
    host_driver_dir: Option<String>,
    /// The host folder that holds nvidiactl and the other device files.
    #[arg(long, default_value = "/dev")]
    host_dev_dir: String,
}

#[derive(clap::ValueEnum, Clone, Copy, Debug, PartialEq)]
enum Mode {
    Env,
    JitCdi,
    VolumeMounts,
    Cdi,
    CdiAnnotations,
    DeviceNodes,
}

impl Handover {
    /// Why no container could use a card while these [`CONTROL_FILES`] are missing. A runtime would make them, but a
    /// folder without the first is the wrong one.
    pub fn problem(&self, missing: &[&str]) -> Option<String> {
        let name = missing.iter().find(|name| CONTROL_FILES[..2].contains(name))?;
        (self.mode == Mode::DeviceNodes || (self.pass_device_specs && *name == CONTROL_FILES[0])).then(|| {
            format!(
                "the node has no {}; run `nvidia-modprobe -u -c 0` there, or set deviceNodes.devDir",
                self.on_host(name)
            )
        })
    }

    /// Without a runtime of NVIDIA's, a slice is given by its device files alone.
    pub fn can_give(&self, card: &Card) -> bool {
        self.mode != Mode::DeviceNodes || card.slice.as_ref().is_none_or(|slice| !slice.caps.is_empty())
    }

    fn on_host(&self, name: &str) -> String {
        format!("{}/{name}", self.host_dev_dir.trim_end_matches('/'))
    }

    /// The `missing` [`CONTROL_FILES`] are left out, since naming one keeps the container from starting.
    pub fn grant(
        &self,
        id: &str,
        cards: &[Card],
        missing: &[&str],
        variables: HashMap<String, String>,
        enforced: Enforced,
    ) -> ContainerAllocateResponse {
        let mut grant = ContainerAllocateResponse { envs: variables, ..Default::default() };
        let names = |kind: &str| cards.iter().map(|card| format!("{kind}={}", card.uuid)).collect_vec();
        let read_only =
            |host: &str, container_path| Mount { host_path: host.into(), container_path, read_only: true };
        // It is set in every mode, since CUDA images say `all` and NVIDIA's runtime would obey.
        let mut visible = "void".to_owned();
        match self.mode {
            Mode::Env => visible = cards.iter().map(|card| &card.uuid).join(","),
            Mode::JitCdi => visible = names(JIT_KIND).join(","),
            Mode::VolumeMounts => {
                visible = MOUNT_FOLDER.into();
                let mount = |card: &Card| read_only("/dev/null", format!("{MOUNT_FOLDER}/{}", card.uuid));
                grant.mounts = cards.iter().map(mount).collect();
            }
            Mode::Cdi => {
                grant.cdi_devices = names(&self.cdi_kind).into_iter().map(|name| CdiDevice { name }).collect()
            }
            Mode::CdiAnnotations => {
                grant
                    .annotations
                    .insert(format!("cdi.k8s.io/vramshare_{id}"), names(&self.cdi_kind).join(","));
            }
            Mode::DeviceNodes => {
                grant.mounts.extend(
                    self.host_driver_dir.iter().map(|dir| read_only(dir, "/usr/local/nvidia".into())),
                );
            }
        }
        if self.pass_device_specs || self.mode == Mode::DeviceNodes {
            let controls = CONTROL_FILES.into_iter().filter(|name| !missing.contains(name)).map(String::from);
            let caps = cards.iter().flat_map(|card| &card.slice).flat_map(|slice| &slice.caps);
            let caps = caps.map(|number| format!("nvidia-caps/nvidia-cap{number}"));
            let files =
                cards.iter().map(|card| format!("nvidia{}", card.minor)).unique().chain(caps).chain(controls);
            grant.devices.extend(files.map(|name| DeviceSpec {
                container_path: format!("/dev/{name}"),
                host_path: self.on_host(&name),
                permissions: "rw".into(),
            }));
        }
        grant.envs.insert(env::VISIBLE_DEVICES.into(), visible);
        grant.mounts.extend(enforced.mounts);
        grant.envs.extend(enforced.variables);
        grant
    }
}

/// No card at all.
pub fn nothing() -> ContainerAllocateResponse {
    ContainerAllocateResponse {
        envs: [(env::VISIBLE_DEVICES.into(), "void".into())].into(),
        ..Default::default()
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;
    use crate::{decide::testing::state, options::Options};

    fn handover(flags: &str) -> Handover {
        Options::parse_from(["agent", "--node-name=a"].into_iter().chain(flags.split(' '))).handover
    }

    fn grant(flags: &str, missing: &[&str]) -> ContainerAllocateResponse {
        let cards = state([]).shared_cards().cloned().collect_vec();
        handover(flags).grant("id", &cards, missing, HashMap::new(), Enforced::default())
    }

    #[test]
    fn every_mode_overrides_the_images_visible_devices() {
        let modes = ["env", "jit-cdi", "volume-mounts", "cdi", "cdi-annotations", "device-nodes"];
        let visible = |mode| grant(&format!("--handover={mode}"), &[]).envs[env::VISIBLE_DEVICES].clone();
        let qualified = "runtime.nvidia.com/gpu=GPU-0,runtime.nvidia.com/gpu=GPU-1";
        assert_eq!(modes.map(visible), ["GPU-0,GPU-1", qualified, MOUNT_FOLDER, "void", "void", "void"]);
    }

    #[test]
    fn the_device_files_that_exist_are_named_where_that_is_asked_for() {
        let files =
            |flags| grant(flags, &["nvidia-uvm-tools"]).devices.iter().map(|it| &it.host_path).join(" ");
        let all = "/dev/nvidia0 /dev/nvidia1 /dev/nvidiactl /dev/nvidia-uvm";
        assert_eq!(
            ["--handover=env", "--pass-device-specs", "--handover=device-nodes"].map(files),
            ["", all, all]
        );
    }

    #[test]
    fn only_a_node_with_no_runtime_to_make_it_waits_for_the_unified_memory_file() {
        let direct = handover("--handover=device-nodes --host-dev-dir=/run/dev/");
        assert!(
            direct.problem(&CONTROL_FILES[1..]).unwrap().starts_with("the node has no /run/dev/nvidia-uvm; ")
        );
        assert_eq!(direct.problem(&CONTROL_FILES[2..]), None);
        let through_runtime = handover("--pass-device-specs");
        assert_eq!(through_runtime.problem(&CONTROL_FILES[1..]), None);
        assert!(through_runtime.problem(&CONTROL_FILES).unwrap().ends_with("set deviceNodes.devDir"));
    }
}
