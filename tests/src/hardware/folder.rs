//! The folder of checks for a machine with a real card.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use tokio::process::Command;

use crate::host::build::PROBE;
use crate::host::checkout;
use crate::host::image::libraries;
use crate::host::process::run;

const PROGRAMS: [&str; 5] = ["vramshare-agent", PROBE, "gpu-use", "compare-answers", "count-memory"];
pub const MAX_BYTES: u64 = 50 << 20;

/// Writes it from the programs in `built`, and returns its size. It brings its own C library and loader, so it does not
/// depend on the machine's distribution.
pub async fn write(folder: &Path, built: &Path) -> Result<u64> {
    let (bin, lib) = (folder.join("bin"), folder.join("lib"));
    for folder in [&bin, &lib] {
        fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
    }
    let mut size = 0;
    for entry in fs::read_dir(checkout::root().join("tests/hardware"))? {
        let file = entry?.path();
        if file.extension().is_some_and(|kind| kind == "sh" || kind == "py") {
            size += fs::copy(&file, folder.join(file.file_name().unwrap_or_default()))?;
        }
    }
    let preloads = [checkout::preload()?, built.join("libioctl_trace.so")].map(|file| (file, &lib));
    for (file, folder) in PROGRAMS.map(|name| (built.join(name), &bin)).into_iter().chain(preloads) {
        let copy = folder.join(file.file_name().unwrap_or_default());
        run(Command::new("strip").arg("-o").arg(&copy).arg(file)).await?;
        size += fs::metadata(copy)?.len();
    }
    // A debug build of it would nearly fill the folder.
    let agent = bin.join(PROGRAMS[0]);
    size -= fs::metadata(&agent)?.len();
    run(Command::new("gzip").args(["--fast", "--force"]).arg(&agent)).await?;
    size += fs::metadata(agent.with_extension("gz"))?.len();

    let programs = PROGRAMS.map(|name| built.join(name));
    for library in libraries(programs.iter().map(|path| path.as_path())).await? {
        let library = Path::new(&library);
        let name = library.file_name().unwrap_or_default().to_string_lossy();
        size += fs::copy(library, lib.join(if name.starts_with("ld-") { "loader" } else { &name }))?;
    }
    ensure!(
        size < MAX_BYTES,
        "the folder takes {} MiB, over the limit of {}; pass --release",
        size >> 20,
        MAX_BYTES >> 20
    );
    Ok(size)
}
