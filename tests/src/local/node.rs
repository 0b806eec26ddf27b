//! A node: a machine with containerd, a kubelet and a simulated NVIDIA driver.

use std::fs;
use std::net::Ipv4Addr;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nvml_sim::Driver;
use serde_json::json;

use super::control_plane::{ControlPlane, GATEWAY};
use super::machine::{Machine, Owner};
use crate::host::build::Build;
use crate::host::cache::{self, Programs};
use crate::host::checkout;
use crate::host::image::{self, SANDBOX_IMAGE};
use crate::host::process::run;
use crate::spec::NodeSpec;
use crate::wait::until;

pub const KUBELET: &str = "kubelet";
pub const CONTAINERD: &str = "containerd";

/// The folder on every node that holds `usr/lib/libnvidia-ml.so.1`.
pub const DRIVER_ROOT: &str = "/run/nvidia/driver";

/// What every node of a cluster is made from.
pub(crate) struct Parts {
    pub programs: Programs,
    /// The folder of this checkout's programs, which has the simulated driver.
    pub built: PathBuf,
    /// The version of vramshare that is installed first.
    pub build: Build,
    pub images: Vec<PathBuf>,
}

impl Parts {
    /// Fetches and builds what is missing.
    pub async fn prepare(kubernetes: &str, commit: Option<&str>, release: bool) -> Result<Self> {
        let programs = cache::cluster_programs(kubernetes).await?;
        let built = checkout::build(release).await?;
        let build = Build::of(commit, release, &programs.runtime).await?;
        let images = vec![
            image::busybox(&programs.runtime).await?,
            image::gpu_workload(&built, &programs.runtime).await?,
            build.image.clone(),
        ];
        Ok(Self { programs, built, build, images })
    }
}

pub struct Node {
    pub spec: NodeSpec,
    pub address: Ipv4Addr,
    pub machine: Machine,
    pub(crate) owner: Owner,
}

impl Node {
    /// Starts the node's programs. `number`, from 1, picks its addresses.
    pub(crate) async fn start(
        plane: &ControlPlane,
        parts: &Parts,
        spec: NodeSpec,
        number: u8,
    ) -> Result<Self> {
        ensure!(number <= 100, "a local cluster holds at most 100 nodes");
        let (machine, owner) = Machine::start(&spec.name, Some(plane.machine), &spec.host_folders).await?;
        let node = Self { spec, address: Ipv4Addr::new(10, 0, 0, 100 + number), machine, owner };
        node.connect(plane.machine, number).await?;
        node.install_driver(&parts.built)?;
        node.start_containerd(parts).await?;
        node.start_kubelet(plane, &parts.programs).await?;
        Ok(node)
    }

    /// The simulated driver as it is now.
    pub fn driver(&self) -> Result<Driver> {
        Driver::load(&self.driver_folder()).with_context(|| format!("cannot read {}'s cards", self.spec.name))
    }

    /// Changes the simulated driver. The next NVML call on the node sees the change.
    pub fn edit_driver(&self, edit: impl FnOnce(&mut Driver)) -> Result<()> {
        let mut driver = self.driver()?;
        edit(&mut driver);
        Ok(driver.save(&self.driver_folder())?)
    }

    /// The allocations that have failed because a card was full.
    pub fn exhaustions(&self) -> Result<Vec<String>> {
        Ok(nvml_sim::exhaustions(&self.driver_folder())?)
    }

    /// The UUID of the card that had this index when the node started.
    pub fn uuid(&self, index: usize) -> &str {
        &self.spec.driver.cards[index].uuid
    }

    /// Where the host finds this node's `libnvidia-ml.so.1` and its state.
    pub fn driver_folder(&self) -> PathBuf {
        self.machine.path(DRIVER_ROOT).join("usr/lib")
    }

    /// Lets containerd and all that it runs to start containers have the CPU before the rest of the cluster.
    ///
    /// Linux's autogroups share the CPU equally among sessions. containerd's holds every shim and runc of the node, and
    /// each container is one of its own, so on a full host the starts would otherwise pile up there.
    pub async fn favour_container_starts(&self) -> Result<()> {
        let group = format!("/proc/$(cat /run/{CONTAINERD}.pid)/autogroup");
        // A host that refuses the priority only makes the starts slower.
        self.machine.shell(&format!("echo -15 >{group} || true")).await.map(drop)
    }

    fn install_driver(&self, built: &Path) -> Result<()> {
        let folder = self.driver_folder();
        fs::create_dir_all(&folder)?;
        fs::copy(built.join("libnvml_sim.so"), folder.join("libnvidia-ml.so.1"))?;
        symlink("libnvidia-ml.so.1", folder.join("libcuda.so.1"))?;
        fs::copy(built.join("nvidia-smi-sim"), folder.join("nvidia-smi"))?;
        Ok(self.spec.driver.save(&folder)?)
    }

    async fn connect(&self, plane: Machine, number: u8) -> Result<()> {
        let (address, pid, pods) = (self.address, self.machine.pid(), format!("10.244.{number}.0/24"));
        // With the host's /proc, since `pid` is the host's name for the node.
        let wire = format!(
            "ip link add node{number} type veth peer name eth0 netns {pid}
             ip link set node{number} master cluster up
             ip route add {pods} via {address}"
        );
        let path = crate::host::prerequisites::SYSTEM_PATH;
        run(plane.command_on_network("sh").env("PATH", path).args(["-ec", &wire])).await?;
        let configure = format!(
            "ip address add {address}/24 dev eth0; ip link set eth0 up; ip route add default via {GATEWAY}"
        );
        self.machine.shell(&configure).await?;
        let ipam = json!({"type": "host-local", "subnet": pods, "routes": [{"dst": "0.0.0.0/0"}]});
        let network =
            json!({"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "ptp", "ipam": ipam}]});
        self.machine.write("/etc/cni/net.d/pods.conflist", network.to_string())
    }

    async fn start_containerd(&self, parts: &Parts) -> Result<()> {
        let machine = self.machine;
        self.install_nvidia_runtime()?;
        for program in fs::read_dir(&parts.programs.runtime)? {
            let program = program?;
            symlink(program.path(), machine.path("/opt/bin").join(program.file_name()))?;
        }
        let config = include_str!("containerd.toml")
            .replace("{sandbox_image}", SANDBOX_IMAGE)
            .replace("{snapshotter}", snapshotter()?);
        machine.write("/etc/containerd/config.toml", config)?;
        machine.shell("mkdir -p /etc/cdi /run/cdi").await?;
        machine.spawn(CONTAINERD, "containerd", &["--log-level=warn"]).await?;
        until("containerd to listen", Duration::from_secs(60), async || {
            let listens = machine.path("/run/containerd/containerd.sock").exists();
            ensure!(listens, "it said: {}", machine.service_log(CONTAINERD));
            Ok(())
        })
        .await?;
        for image in &parts.images {
            import_image(machine, image).await?;
        }
        Ok(())
    }

    async fn start_kubelet(&self, plane: &ControlPlane, programs: &Programs) -> Result<()> {
        let user = format!("system:node:{}", self.spec.name);
        let identity = plane.authority.issue(&user, "system:nodes", &[&self.address.to_string()])?;
        for (name, content) in [
            (
                "kubelet.conf",
                plane.authority.kubeconfig(&format!("https://{GATEWAY}"), &identity).to_string(),
            ),
            ("kubelet.yaml", include_str!("kubelet.yaml").to_owned()),
            ("kubelet.crt", identity.certificate),
            ("kubelet.key", identity.key),
            ("ca.crt", plane.authority.certificate()),
        ] {
            self.machine.write(format!("/etc/kubernetes/{name}"), content)?;
        }
        let labels: Vec<_> = self.spec.labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
        let mut flags = vec![
            "--config=/etc/kubernetes/kubelet.yaml".to_owned(),
            "--kubeconfig=/etc/kubernetes/kubelet.conf".to_owned(),
            format!("--node-ip={}", self.address),
            format!("--node-labels={}", labels.join(",")),
        ];
        flags.extend(self.spec.kubelet_flags.iter().cloned());
        self.machine.spawn(KUBELET, programs.kubernetes.join(KUBELET), &flags).await
    }
}

/// The native snapshotter works anywhere, but copies the image for every container.
fn snapshotter() -> Result<&'static str> {
    Ok(if fs::read_to_string("/proc/filesystems")?.contains("overlay") { "overlayfs" } else { "native" })
}

pub(crate) async fn import_image(node: Machine, archive: &Path) -> Result<()> {
    let import = ["--namespace=k8s.io", "images", "import", "--snapshotter", snapshotter()?];
    run(node.command("ctr").args(import).arg(archive)).await.map(drop)
}
