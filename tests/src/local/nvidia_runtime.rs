//! NVIDIA's container runtime on a node: a stand-in, or the real toolkit over the simulated driver.

use std::path::Path;

use anyhow::Result;
use nvml_sim::{Driver, INJECTED};
use tokio::process::Command;

use super::node::{DRIVER_ROOT, Node};
use crate::host::{cache, process::run};

/// What containerd runs in place of runc.
const RUNTIME: &str = "/opt/bin/nvidia-runtime";
const TOOLKIT: [&str; 3] = ["nvidia-ctk", "nvidia-container-runtime", "nvidia-cdi-hook"];
const TOOLKIT_VERSION: &str = "v1.20.2";

impl Node {
    /// Puts the stand-in in front of runc. It knows the cards that the node started with.
    pub fn install_nvidia_runtime(&self) -> Result<()> {
        self.list_cards(&self.spec.driver)?;
        self.machine.write_script("/opt/bin/runc-with-driver", include_str!("runc-with-driver.sh"))?;
        self.machine.write_script(RUNTIME, include_str!("nvidia-runtime.sh"))
    }

    /// A slice has no index there.
    fn list_cards(&self, driver: &Driver) -> Result<()> {
        let slices = driver.cards.iter().filter(|card| card.slice.is_some()).map(|card| ("-".into(), card));
        let cards =
            driver.physical_cards().enumerate().map(|(index, card)| (index.to_string(), card)).chain(slices);
        let lines = cards.map(|(index, card)| format!("{index} {} {}\n", card.uuid, card.files().join(" ")));
        self.machine.write("/etc/nvidia-cards", lines.collect::<String>())
    }

    /// Gives a card a new layout, as an operator would. See [`Driver::split`].
    pub fn split_card(&self, position: usize, profiles: &str) -> Result<()> {
        let mut driver = self.driver()?;
        driver.split(position, profiles).map_err(anyhow::Error::msg)?;
        self.list_cards(&driver)?;
        self.edit_driver(|old| *old = driver)
    }

    /// Gives the node the slices' device files, and the driver's list of them in `/proc`.
    pub async fn make_slice_files(&self) -> Result<()> {
        let mut script =
            "mkdir -p /dev/nvidia-caps; mount -t tmpfs none /proc/driver; mkdir /proc/driver/nvidia-caps\n"
                .to_owned();
        for (card, slice) in
            self.spec.driver.cards.iter().filter_map(|card| Some((card, card.slice.as_ref()?)))
        {
            for (number, instance) in card.caps().iter().zip(["", "/ci0"]) {
                script += &format!(
                    "cp -a /dev/null /dev/nvidia-caps/nvidia-cap{number}
                     echo gpu{}/gi{}{instance}/access {number} >>/proc/driver/nvidia-caps/mig-minors\n",
                    slice.parent_minor, card.minor
                );
            }
        }
        self.machine.shell(&script).await.map(drop)
    }

    /// Leaves plain runc, which is also what the GPU Operator's runtime falls back to while no driver is loaded.
    pub fn remove_nvidia_runtime(&self) -> Result<()> {
        self.machine.write_script(RUNTIME, r#"exec /opt/bin/runc-with-driver "$@""#)
    }

    /// Gives the node the driver's device files, as null devices.
    pub async fn make_device_files(&self) -> Result<()> {
        let minors: String =
            self.spec.driver.physical_cards().map(|card| format!("{} ", card.minor)).collect();
        let script =
            format!("for name in {minors} ctl -uvm -uvm-tools; do cp -a /dev/null /dev/nvidia$name; done");
        self.machine.shell(&script).await.map(drop)
    }

    /// Puts the host's driver in the simulated one's place: the libraries in this folder, and the device files.
    pub async fn use_host_driver(&self, libraries: &Path) -> Result<()> {
        let script = r#"for file in "$1"/libcuda.so.1 "$1"/libnvidia-ml.so.1 "$1"/libnvidia-ptxjitcompiler.so.1 \
                "$1"/libnvidia-nvvm.so.? "$1"/libnvidia-gpucomp.so.*; do
                [ ! -e "$file" ] || cp --remove-destination "$file" "$2"
            done
            for file in /dev/nvidia*; do [ ! -c "$file" ] || cp -a "$file" "$3"; done"#;
        let mut copy = Command::new("sh");
        copy.args(["-ec", script, "sh"])
            .arg(libraries)
            .arg(self.driver_folder())
            .arg(self.machine.path("/dev"));
        run(&mut copy).await.map(drop)
    }

    /// Installs NVIDIA's own programs, and lays the simulated driver out as a real one is. From then on a container has
    /// only the libraries that the toolkit gives it. It needs Go.
    pub async fn install_nvidia_toolkit(&self) -> Result<()> {
        for name in TOOLKIT {
            let package = format!("github.com/NVIDIA/nvidia-container-toolkit/cmd/{name}");
            let program = cache::go_program(name, &package, TOOLKIT_VERSION).await?;
            std::os::unix::fs::symlink(program, self.machine.path(Path::new("/opt/bin").join(name)))?;
        }
        self.make_device_files().await?;
        // The toolkit goes by versioned names and sonames, so each library is an empty one that needs the simulator.
        let script = format!(
            r#"version={} state={DRIVER_ROOT}/usr/lib libraries={DRIVER_ROOT}/usr/lib/$(cc -dumpmachine)
            mkdir -p "$libraries" {DRIVER_ROOT}/usr/local/bin; cd "$libraries"
            ln -s $state {INJECTED}
            mkdir {DRIVER_ROOT}/dev; cp -a /dev/nvidia* {DRIVER_ROOT}/dev/
            mv $state/nvidia-smi {DRIVER_ROOT}/usr/local/bin/
            mv $state/libnvidia-ml.so.1 libnvidia-sim.so.$version
            rm $state/libcuda.so.1; : >$state/libcuda.so.1
            for name in libcuda libnvidia-ml; do
                cc -shared -o $name.so.$version -Wl,-soname,$name.so.1,-rpath,'$ORIGIN',--no-as-needed libnvidia-sim.so.$version
                ln -s $name.so.$version $name.so.1
            done"#,
            self.spec.driver.version
        );
        self.machine.shell(&script).await.map(drop)
    }

    /// Has the real runtime start the node's containers. `settings` are `KEY=VALUE`, for its config.toml.
    pub async fn use_nvidia_toolkit(&self, settings: &str) -> Result<()> {
        let script = format!(
            "mkdir -p /etc/nvidia-container-runtime; rm -f /etc/nvidia-container-runtime/config.toml
             for setting in nvidia-container-cli.root={DRIVER_ROOT} nvidia-ctk.path=/opt/bin/nvidia-cdi-hook \
                 nvidia-container-runtime.runtimes=/opt/bin/runc-with-driver {settings}; do
                 nvidia-ctk config --in-place --set $setting
             done"
        );
        self.machine.shell(&script).await?;
        self.machine.write_script(RUNTIME, r#"exec /opt/bin/nvidia-container-runtime "$@""#)
    }
}
