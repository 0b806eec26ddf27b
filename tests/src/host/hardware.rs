//! The folder of checks for a machine with a real card.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use tokio::process::Command;

use super::image::libraries;
use super::process::run;

const PROGRAMS: [&str; 3] = ["vramshare-agent", "gpu-use", "compare-answers"];
/// NVIDIA's libraries load these, and they must come from the same glibc as the rest.
const FOR_THE_DRIVER: [&str; 4] = ["libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1"];
const MAX_BYTES: u64 = 50 << 20;

/// Writes it from the programs in `built`, and returns its size. It brings its own C library and loader, so it does not
/// depend on the machine's distribution.
pub async fn write(folder: &Path, built: &Path) -> Result<u64> {
    let (bin, lib, script) = (folder.join("bin"), folder.join("lib"), folder.join("run.sh"));
    for folder in [&bin, &lib] {
        fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
    }
    fs::write(&script, include_str!("../../hardware/run.sh"))?;
    fs::set_permissions(&script, fs::Permissions::from_mode(0o755))?;

    let mut size = 0;
    for name in PROGRAMS {
        run(Command::new("strip").arg("-o").arg(bin.join(name)).arg(built.join(name))).await?;
        size += fs::metadata(bin.join(name))?.len();
    }
    let programs = PROGRAMS.map(|name| built.join(name));
    for library in libraries(programs.iter().map(|path| path.as_path())).await? {
        let library = Path::new(&library);
        let name = library.file_name().unwrap_or_default().to_string_lossy();
        size += fs::copy(library, lib.join(if name.starts_with("ld-") { "loader" } else { &name }))?;
        for name in FOR_THE_DRIVER.into_iter().filter(|_| name == "libc.so.6") {
            size += fs::copy(library.with_file_name(name), lib.join(name))?;
        }
    }
    ensure!(
        size < MAX_BYTES,
        "the folder takes {} MiB, over the limit of {}; pass --release",
        size >> 20,
        MAX_BYTES >> 20
    );
    Ok(size)
}
