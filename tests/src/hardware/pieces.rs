//! All that a cluster is made from, packed for a machine with no checkout and no network.
//!
//! Unpacked, it is a [cache](crate::host::cache) with one more folder, which has our programs, images and chart.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::{Context, Result};
use tokio::process::Command;

use super::folder::MAX_BYTES;
use crate::DEFAULT_KUBERNETES;
use crate::host::build::Build;
use crate::host::image::PRODUCT_TAG;
use crate::host::process::run;
use crate::host::{cache, checkout};
use crate::local::node::Parts;

const OURS: &str = "vramshare";
const PROGRAMS: [&str; 4] = ["dev", "kubectl-vramshare", "libnvml_sim.so", "nvidia-smi-sim"];
const IMAGES: [&str; 3] = ["busybox.tar", "gpu-workload.tar", "vramshare.tar"];

/// Writes `piece.00` and so on, and returns how many there are.
pub async fn pack(folder: &Path, release: bool) -> Result<usize> {
    let Parts { programs, built, build, images } = Parts::prepare(DEFAULT_KUBERNETES, None, release).await?;
    let scratch = tempfile::tempdir_in(checkout::state()?)?;
    let ours = scratch.path().join(OURS);
    fs::create_dir(&ours)?;
    for name in PROGRAMS {
        run(Command::new("strip").arg("-o").arg(ours.join(name)).arg(built.join(name))).await?;
    }
    for (source, name) in images.iter().zip(IMAGES).chain([(&build.chart, "chart")]) {
        symlink(source, ours.join(name))?;
    }
    for fetched in [programs.kubernetes, programs.etcd, programs.helm, programs.runtime] {
        symlink(&fetched, scratch.path().join(fetched.file_name().unwrap_or_default()))?;
    }

    fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
    let script = r#"set -o pipefail; rm -f "$2"/piece.*
        tar --create --dereference --directory "$1" . | gzip --fast | split -d --bytes "$3" - "$2/piece.""#;
    let mut pack = Command::new("bash");
    run(pack.args(["-ec", script, "pack"]).arg(scratch.path()).arg(folder).arg((MAX_BYTES - 1).to_string()))
        .await?;
    Ok(fs::read_dir(folder)?.count())
}

/// The parts in the unpacked pieces, which must be this process's cache.
pub(super) async fn unpacked() -> Result<Parts> {
    let ours = cache::folder()?.join(OURS);
    let images = IMAGES.map(|name| ours.join(name));
    let (chart, image) = (ours.join("chart"), images[2].clone());
    Ok(Parts {
        programs: cache::cluster_programs(DEFAULT_KUBERNETES).await?,
        build: Build { programs: ours.clone(), chart, image, tag: PRODUCT_TAG.into() },
        built: ours,
        images: images.into(),
    })
}
