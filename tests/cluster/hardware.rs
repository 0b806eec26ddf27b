//! The script of `cargo dev hardware`, on the simulated driver.

use std::fs;
use std::path::Path;

use anyhow::Result;
use nvml_sim::{Card, Driver, Fault, Process};
use tokio::process::Command;
use vramshare_dev::host::{checkout, hardware};

/// Runs the folder's script over this driver, with nothing else in its environment. Returns its status and output.
async fn run_script(folder: &Path, driver: &Driver) -> Result<(Option<i32>, String)> {
    let (built, machine) = (checkout::build(false).await?, tempfile::tempdir_in(folder)?);
    for library in ["libnvidia-ml.so.1", "libcuda.so.1"] {
        fs::copy(built.join("libnvml_sim.so"), machine.path().join(library))?;
    }
    // A copy could still be open for writing in another test's child, and could then not be run.
    fs::hard_link(built.join("nvidia-smi-sim"), machine.path().join("nvidia-smi"))?;
    driver.save(machine.path())?;
    let mut script = Command::new("/bin/sh");
    script
        .arg(folder.join("run.sh"))
        .arg(folder.join("results"))
        .env_clear()
        .env("LD_LIBRARY_PATH", machine.path());
    let output = script.env("PATH", format!("{}:/usr/bin:/bin", machine.path().display())).output().await?;
    assert_eq!(&Driver::load(machine.path())?, driver, "the script changed the cards");
    Ok((output.status.code(), String::from_utf8([output.stdout, output.stderr].concat())?))
}

#[tokio::test]
async fn the_script_passes_where_the_agent_agrees_with_the_driver_and_fails_where_not() -> Result<()> {
    let folder = tempfile::tempdir_in(checkout::state()?)?;
    let folder = folder.path();
    assert!(hardware::write(folder, &checkout::build(false).await?).await? < 50 << 20);
    let mut driver = Driver::new(vec![
        Card::new("m", 0, "NVIDIA H100 80GB HBM3", 81559),
        Card::new("m", 1, "Tesla T4", 15360),
    ]);
    driver.cards[0].reserved_mib = 470;
    driver.cards[0].processes.push(Process::new(1, 100));
    driver.cards[1].uncorrected_ecc_errors = 1;

    let (status, said) = run_script(folder, &driver).await?;
    assert_eq!((status, said.matches("PASS").count()), (Some(0), 4), "{said}");
    assert!(
        said.contains("81089 MiB") && said.contains("1 withdrawn") && said.contains("556 MiB for 256 MiB"),
        "{said}"
    );
    assert!(fs::read_to_string(folder.join("results/during.agent.json"))?.contains("\"usedMib\": 656"));

    let mut blind = driver.clone();
    blind.faults.insert("nvmlDeviceGetComputeRunningProcesses".into(), Fault::Unsupported);
    blind.faults.insert("nvmlDeviceGetTotalEccErrors".into(), Fault::Unsupported);
    blind.faults.insert("nvmlDeviceGetName".into(), Fault::Unsupported);
    let (status, said) = run_script(folder, &blind).await?;
    assert_eq!(status, Some(1), "{said}");
    assert!(
        ["inventory", "health", "process usage"].iter().all(|check| said.contains(&format!("FAIL {check}"))),
        "{said}"
    );

    driver.faults.insert("cuMemAlloc".into(), Fault::Error(999));
    let (status, said) = run_script(folder, &driver).await?;
    assert!(status == Some(1) && said.contains("cuMemAlloc_v2 failed with CUDA error 999"), "{said}");
    Ok(())
}
