//! Container images, written as archives that containerd imports with no registry.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nvml_sim::INJECTED;
use serde_json::{Value, json};
use tar::{Builder, EntryType, Header};
use tokio::process::Command;

use super::process::{run, step};
use super::{cache, checkout};

pub const PRODUCT_REPOSITORY: &str = "localhost/vramshare";
pub const PRODUCT_TAG: &str = "dev";
/// busybox.
pub const WORKLOAD_IMAGE: &str = "localhost/workload:dev";
/// busybox, glibc, bash as `sh`, and `gpu-use`. Like a CUDA image, it asks the runtime for every card.
pub const GPU_WORKLOAD_IMAGE: &str = "localhost/gpu-workload:dev";
pub const SANDBOX_IMAGE: &str = "localhost/pause:dev";

/// A shell command that idles until SIGTERM, which a container's first process ignores unless it traps it.
pub const IDLE: &str = "trap 'exit 0' TERM; busybox sleep 2147483647 & wait";

/// So that `command: [sleep, ...]` too ends on SIGTERM, and not at the end of the grace period.
const SLEEP: &str = "#!/bin/sh\ntrap 'exit 143' TERM\nbusybox sleep \"$@\" &\nwait $!\n";

const PATH: &str = "PATH=/usr/local/bin:/usr/bin:/bin";

/// NVIDIA's libraries load these, and they must come from the same glibc as the rest.
const FOR_THE_DRIVER: [&str; 4] = ["libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1"];

const PRODUCT_PROGRAMS: [&str; 2] = ["vramshare-webhook", "vramshare-agent"];

/// The archive of the workload and sandbox images.
pub async fn busybox(runtime: &Path) -> Result<PathBuf> {
    let archive = checkout::state()?.join("busybox.tar");
    let _lock = cache::lock(archive.with_extension("lock")).await?;
    if is_current(&archive, &[runtime.join("busybox")]) {
        return Ok(archive);
    }
    let mut layer = Layer::new(&archive)?;
    layer.add_busybox(runtime, &[]).await?;
    let workload = json!({"Env": [PATH], "Cmd": ["sh", "-c", IDLE]});
    let sandbox =
        json!({"Env": [PATH], "Entrypoint": ["busybox", "sleep", "2147483647"], "User": "65535:65535"});
    layer.pack(&[(WORKLOAD_IMAGE, workload), (SANDBOX_IMAGE, sandbox)]).await?;
    Ok(archive)
}

/// The archive of [`GPU_WORKLOAD_IMAGE`]. Like a CUDA image, it gets the driver's libraries from the runtime.
pub async fn gpu_workload(built: &Path, runtime: &Path) -> Result<PathBuf> {
    let archive = checkout::state()?
        .join(format!("gpu-workload-{}.tar", built.file_name().unwrap_or_default().display()));
    let _lock = cache::lock(archive.with_extension("lock")).await?;
    let programs = [built.join("gpu-use"), "/bin/bash".into(), built.join("libnvml_sim.so")];
    if is_current(&archive, &programs) {
        return Ok(archive);
    }
    let mut layer = Layer::new(&archive)?;
    layer.add_busybox(runtime, &["sh"]).await?;
    layer.copy_stripped("usr/local/bin/gpu-use", &programs[0]).await?;
    layer.copy("bin/bash", &programs[1])?;
    layer.link("bin/sh", "bash")?;
    layer.add_libraries(&programs).await?;
    layer.add_unloaded(&programs[0]).await?;
    for file in ["lib/libcuda.so.1", "lib/libnvidia-ml.so.1", "bin/nvidia-smi"] {
        layer.link(&format!("usr/{file}"), &format!("{INJECTED}/{}", &file[4..]))?;
    }
    let users = "root:x:0:0::/:/bin/sh\nnobody:x:65534:65534::/:/bin/sh\n";
    layer.add("etc/passwd", EntryType::Regular, 0o644, users.as_bytes())?;
    layer
        .pack(&[(
            GPU_WORKLOAD_IMAGE,
            json!({"Env": [PATH, "NVIDIA_VISIBLE_DEVICES=all"], "Cmd": ["sh", "-c", IDLE]}),
        )])
        .await?;
    Ok(archive)
}

/// The archive of vramshare's image, from the programs in `built`, the memory cap's files and the host's C library.
/// `driver` is a library that the agent will load.
pub async fn product(
    built: &Path,
    cap: &[PathBuf],
    tag: &str,
    driver: &Path,
    runtime: &Path,
) -> Result<PathBuf> {
    let profile = built.file_name().unwrap_or_default().display();
    let archive = checkout::state()?.join(format!("vramshare-{tag}-{profile}.tar"));
    let _lock = cache::lock(archive.with_extension("lock")).await?;
    let programs = PRODUCT_PROGRAMS.map(|name| built.join(name));
    if is_current(&archive, &[&programs, cap].concat()) {
        return Ok(archive);
    }
    step("Building the image", async {
        let mut layer = Layer::new(&archive)?;
        for (folder, files) in [("usr/local/bin", &programs[..]), ("usr/local/lib/vramshare", cap)] {
            for file in files {
                layer
                    .copy_stripped(
                        &format!("{folder}/{}", file.file_name().unwrap_or_default().display()),
                        file,
                    )
                    .await?;
            }
        }
        layer.add_libraries(&[&programs, cap, &[driver.into()]].concat()).await?;
        // The released image has a shell too, which `doctor --run-pod` uses.
        layer.add_busybox(runtime, &[]).await?;
        let config = json!({"Env": [PATH], "User": "65532:65532"});
        layer.pack(&[(&format!("{PRODUCT_REPOSITORY}:{tag}"), config)]).await
    })
    .await?;
    Ok(archive)
}

/// The paths of the shared libraries that these programs need, with the loader and those that a real driver needs.
pub(crate) async fn libraries(programs: impl IntoIterator<Item = &Path>) -> Result<BTreeSet<String>> {
    let needed = run(Command::new("ldd").args(programs)).await?;
    let words = needed.lines().filter(|line| line.starts_with('\t')).flat_map(str::split_whitespace);
    let mut paths: BTreeSet<_> = words.filter(|word| word.starts_with('/')).map(String::from).collect();
    if let Some(folder) = paths.iter().find_map(|path| path.strip_suffix("libc.so.6")) {
        paths.extend(FOR_THE_DRIVER.map(|name| format!("{folder}{name}")));
    }
    Ok(paths)
}

fn is_current(archive: &Path, sources: &[PathBuf]) -> bool {
    let modified = |path: &Path| fs::metadata(path).and_then(|file| file.modified()).ok();
    let recipe = checkout::root().join(file!());
    sources.iter().chain([&recipe]).all(|source| modified(source) < modified(archive))
}

/// The one layer of the images in an archive.
struct Layer {
    archive: PathBuf,
    tar: Builder<File>,
}

impl Layer {
    fn new(archive: &Path) -> Result<Self> {
        let tar = Builder::new(File::create(archive.with_extension("layer"))?);
        let mut layer = Self { archive: archive.to_owned(), tar };
        layer.add("tmp", EntryType::Directory, 0o1777, &[])?;
        Ok(layer)
    }

    fn add(&mut self, name: &str, kind: EntryType, mode: u32, content: &[u8]) -> io::Result<()> {
        self.tar.append_data(&mut header(kind, mode, content.len()), name, content)
    }

    fn copy(&mut self, name: &str, source: &Path) -> Result<()> {
        let content = fs::read(source).with_context(|| format!("cannot read {}", source.display()))?;
        Ok(self.add(name, EntryType::Regular, 0o755, &content)?)
    }

    async fn copy_stripped(&mut self, name: &str, source: &Path) -> Result<()> {
        let stripped = self.archive.with_extension("stripped");
        run(Command::new("strip").arg("-o").arg(&stripped).arg(source)).await?;
        self.copy(name, &stripped)?;
        Ok(fs::remove_file(stripped)?)
    }

    async fn add_libraries(&mut self, programs: &[PathBuf]) -> Result<()> {
        let libraries = libraries(programs.iter().map(PathBuf::as_path)).await?;
        libraries
            .iter()
            .try_for_each(|library| self.copy(library.trim_start_matches('/'), Path::new(library)))
    }

    /// `gpu-use-unloaded`, which like a static program does not load the memory cap. Its loader looks for another file.
    async fn add_unloaded(&mut self, program: &Path) -> Result<()> {
        const NAME: &[u8] = b"/etc/ld.so.preload";
        let libraries = libraries([program]).await?;
        let mut loader =
            fs::read(libraries.iter().find(|path| path.contains("/ld-")).context("it has no loader")?)?;
        while let Some(at) = loader.windows(NAME.len()).position(|bytes| bytes == NAME) {
            loader[at + 1] = b'_';
        }
        self.add("usr/local/lib/loader", EntryType::Regular, 0o755, &loader)?;
        let script = "#!/bin/sh\nexec /usr/local/lib/loader /usr/local/bin/gpu-use \"$@\"\n";
        Ok(self.add("usr/local/bin/gpu-use-unloaded", EntryType::Regular, 0o755, script.as_bytes())?)
    }

    async fn add_busybox(&mut self, runtime: &Path, except: &[&str]) -> Result<()> {
        let program = runtime.join("busybox");
        self.copy("bin/busybox", &program)?;
        self.add("bin/sleep", EntryType::Regular, 0o755, SLEEP.as_bytes())?;
        for applet in run(Command::new(&program).arg("--list")).await?.lines() {
            if !["busybox", "sleep"].contains(&applet) && !except.contains(&applet) {
                self.link(&format!("bin/{applet}"), "busybox")?;
            }
        }
        Ok(())
    }

    fn link(&mut self, name: &str, target: &str) -> io::Result<()> {
        self.tar.append_link(&mut header(EntryType::Symlink, 0o777, 0), name, target)
    }

    /// Writes the archive, with one image for each name and configuration.
    async fn pack(self, images: &[(&str, Value)]) -> Result<()> {
        drop(self.tar.into_inner()?);
        let (layer, draft) = (self.archive.with_extension("layer"), self.archive.with_extension("draft"));
        let sum = run(Command::new("sha256sum").arg(&layer)).await?;
        let digest = format!("sha256:{}", sum.split_whitespace().next().unwrap_or_default());
        let mut archive = Builder::new(File::create(&draft)?);
        archive.append_path_with_name(&layer, "layer.tar")?;
        let mut add_json = |name: &str, value: Value| {
            let text = value.to_string();
            archive.append_data(&mut header(EntryType::Regular, 0o644, text.len()), name, text.as_bytes())
        };
        let architecture = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
        let mut manifest = Vec::new();
        for (number, (name, config)) in images.iter().enumerate() {
            let file = format!("config-{number}.json");
            let rootfs = json!({"type": "layers", "diff_ids": [digest]});
            add_json(
                &file,
                json!({"architecture": architecture, "os": "linux", "config": config, "rootfs": rootfs}),
            )?;
            manifest.push(json!({"Config": file, "RepoTags": [name], "Layers": ["layer.tar"]}));
        }
        add_json("manifest.json", manifest.into())?;
        archive.finish()?;
        fs::remove_file(layer)?;
        Ok(fs::rename(draft, self.archive)?)
    }
}

fn header(kind: EntryType, mode: u32, size: usize) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size as u64);
    header.set_uid(0);
    header.set_gid(0);
    header
}
