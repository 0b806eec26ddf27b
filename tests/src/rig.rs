//! The library with no cluster: containers' files, and a simulated driver beneath.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::Result;
use nvml_sim::{Card, Driver};
use tempfile::TempDir;
use tokio::process::Command;
use vramshare_cap::{CardLimit, Limits, Uuid, file, usage};
use vramshare_probe::report::Report;
use vramshare_turns::{Terms, WHOLE, file as turns};

use crate::host::checkout;

/// Binds each `SOURCE TARGET` before `--`, and runs the rest as nobody. NVIDIA's libraries would make device files and
/// load kernel modules if they could.
const CONFINE: &str = r#"
    while [ "$1" != -- ]; do mkdir -p "$2"; mount --bind "$1" "$2"; shift 2; done
    exec setpriv --reuid=65534 --regid=65534 --clear-groups --no-new-privs "$@""#;

pub struct Rig {
    folder: TempDir,
    pub driver: Driver,
    /// The host's folders, by the names that commands see them under.
    mounts: Vec<(PathBuf, &'static str)>,
}

impl Rig {
    /// Two cards of 16 GiB, and this many MiB of each for the container.
    pub async fn new(version: &str, mib: &[u64], release: bool) -> Result<Self> {
        let cards =
            [0, 1].map(|slot| Card { reserved_mib: 400, ..Card::new("rig", slot, "Tesla T4", 16384) });
        let (built, driver) = (
            checkout::build(release).await?,
            Driver { version: version.into(), ..Driver::new(cards.into()) },
        );
        let rig = Self { folder: tempfile::tempdir()?, driver, mounts: vec![(built.clone(), "built")] };
        fs::set_permissions(rig.path(""), Permissions::from_mode(0o777))?;
        rig.driver.save(&rig.path(""))?;
        fs::copy(built.join("libnvml_sim.so"), rig.path("libnvidia-ml.so.1"))?;
        symlink("libnvidia-ml.so.1", rig.path("libcuda.so.1"))?;
        fs::copy(checkout::preload()?, rig.path(file::LIBRARY))?;

        let limit = |(card, mib): (&Card, &u64)| CardLimit {
            uuid: Uuid(u128::from_be_bytes(card.binary_uuid())),
            container: mib << 20,
            pod: mib << 20,
        };
        let cards = rig.driver.cards.iter().zip(mib).map(limit).collect();
        fs::write(rig.path(file::LIMITS), Limits { cards, ..Default::default() }.to_string())?;
        fs::write(rig.path(file::USAGE), vec![0; usage::BYTES])?;
        fs::set_permissions(rig.path(file::USAGE), Permissions::from_mode(0o666))?;
        Ok(rig)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Makes the files of one more pod on the first card, with no memory cap. Returns its library. The guarantee and the
    /// limit are in percent.
    pub fn taking_turns(&self, pod: u64, share: [u64; 2]) -> Result<String> {
        self.with_terms(pod, share, false)
    }

    /// The same, for a pod that may be critical.
    pub fn with_terms(&self, pod: u64, [guarantee, limit]: [u64; 2], is_critical: bool) -> Result<String> {
        let (folder, card) =
            (self.path(&format!("pod-{pod}")), Uuid(u128::from_be_bytes(self.driver.cards[0].binary_uuid())));
        let terms =
            Terms { pod, guarantee: guarantee * WHOLE / 100, limit: limit * WHOLE / 100, is_critical };
        fs::create_dir(&folder)?;
        fs::hard_link(self.path(file::LIBRARY), folder.join(file::LIBRARY))?;
        fs::write(folder.join(turns::TERMS), terms.with_cards(&[card]).to_string())?;
        fs::write(folder.join(turns::BUDGETS), [0; turns::BUDGETS_BYTES])?;
        fs::File::options().create(true).append(true).open(self.path("turns"))?;
        symlink("../turns", folder.join(format!("{}0", turns::ROWS)))?;
        for shared in [folder.join(turns::BUDGETS), self.path("turns")] {
            fs::set_permissions(shared, Permissions::from_mode(0o666))?;
        }
        Ok(folder.join(file::LIBRARY).display().to_string())
    }

    /// `gpu-use`, with these arguments and this library, if any.
    pub fn gpu_use(&self, library: &str, arguments: &str) -> Command {
        let mut command = self.command(library, self.path("built/gpu-use"));
        command.args(arguments.split_whitespace());
        command
    }

    /// Lets commands reach a folder of the host at `self.path(name)`.
    pub fn mount(&mut self, folder: &Path, name: &'static str) -> PathBuf {
        self.mounts.push((folder.into(), name));
        self.path(name)
    }

    /// Puts NVIDIA's own library from this folder in the simulated one's place.
    pub fn use_library(&mut self, folder: &Path, library: &'static str) -> Result<()> {
        fs::remove_file(self.path(library))?;
        let place = if library == "libcuda.so.1" { "cuda" } else { "nvml" };
        Ok(symlink(self.mount(folder, place).join(library), self.path(library))?)
    }

    /// The cap, if it is wanted, and then the simulated driver.
    pub fn preloads(&self, is_capped: bool) -> String {
        let cap = is_capped.then(|| self.path(file::LIBRARY));
        let all = cap.into_iter().chain([self.path("built/libdriver_preload.so")]);
        all.map(|path| path.display().to_string()).collect::<Vec<_>>().join(" ")
    }

    /// Runs unprivileged, in a mount namespace of its own, with these libraries preloaded. It keeps its PID.
    pub fn command(&self, preloads: &str, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new("/usr/bin/unshare");
        command.args(["--mount", "sh", "-ec", CONFINE, "sh"]).kill_on_drop(true).current_dir(self.path(""));
        for (source, name) in &self.mounts {
            command.arg(source).arg(self.path(name));
        }
        command
            .env_clear()
            .env("PATH", "/usr/bin:/bin")
            .env("DRIVER_SIM", self.path(""))
            // libcuda loads its compiler by name.
            .env("LD_LIBRARY_PATH", format!("{}:{}", self.path("").display(), self.path("cuda").display()));
        command.args(["--", "env", &format!("LD_PRELOAD={preloads}")]).arg(program.as_ref());
        command
    }

    /// What the probe reports, and its last words. NVIDIA's libcuda needs the preloaded driver.
    pub async fn probe(&self, preloads_driver: bool) -> Result<(Vec<Report>, String)> {
        let preloads = if preloads_driver { self.preloads(false) } else { String::new() };
        let mut probe = self.command(&preloads, self.path("built/vramshare-probe"));
        let output = probe.arg(self.path("")).args(["libcuda.so.1", "libnvidia-ml.so.1"]).output().await?;
        let reports: Result<_, _> =
            serde_json::Deserializer::from_slice(&output.stdout).into_iter().collect();
        Ok((reports?, String::from_utf8(output.stderr)?))
    }

    /// One of the workspace's programs, under the cap.
    pub fn capped(&self, program: &str) -> Command {
        self.command(&self.preloads(true), self.path("built").join(program))
    }
}
