//! The script of `cargo dev hardware`, on the simulated driver.

use std::fs;
use std::path::Path;

use anyhow::Result;
use nvml_sim::{Card, Driver, Fault, Process};
use tokio::process::Command;
use vramshare_dev::hardware::folder as hardware;
use vramshare_dev::host::checkout;

/// Runs the folder's script over this driver, with nothing else in its environment. Returns its status and output.
pub async fn run_script(folder: &Path, part: &str, driver: &Driver) -> Result<(Option<i32>, String)> {
    let (built, machine) = (checkout::build(false).await?, tempfile::tempdir_in(folder)?);
    fs::copy(built.join("libnvml_sim.so"), machine.path().join("libnvidia-ml.so.1"))?;
    std::os::unix::fs::symlink("libnvidia-ml.so.1", machine.path().join("libcuda.so.1"))?;
    // A copy could still be open for writing in another test's child, and could then not be run.
    fs::hard_link(built.join("nvidia-smi-sim"), machine.path().join("nvidia-smi"))?;
    driver.save(machine.path())?;
    let mut script = Command::new("/bin/sh");
    script
        .arg(folder.join("run.sh"))
        .arg(folder.join("results"))
        .arg(part)
        .env_clear()
        .env("BUSY_SECONDS", "1")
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

    let (status, said) = run_script(folder, "agent", &driver).await?;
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
    let (status, said) = run_script(folder, "agent", &blind).await?;
    assert_eq!(status, Some(1), "{said}");
    assert!(
        ["inventory", "health", "process usage"]
            .iter()
            .all(|check| said.contains(&format!("FAIL agent {check}"))),
        "{said}"
    );

    driver.faults.insert("cuMemAlloc".into(), Fault::Error(999));
    let (status, said) = run_script(folder, "agent", &driver).await?;
    assert!(status == Some(1) && said.contains("cuMemAlloc_v2 failed with CUDA error 999"), "{said}");
    Ok(())
}

/// How close they come depends on how busy this machine is, and is the benchmark's business.
#[tokio::test]
async fn the_compute_checks_hold_a_pod_back_and_fail_where_it_cannot_run() -> Result<()> {
    let folder = tempfile::tempdir_in(checkout::state()?)?;
    hardware::write(folder.path(), &checkout::build(false).await?).await?;
    let mut driver = Driver::new(vec![Card::new("m", 0, "Tesla T4", 15360)]);
    let (_, said) = run_script(folder.path(), "compute", &driver).await?;
    let figures = |name: &'static str| {
        said.lines().filter_map(move |line| line.split_once(name)?.1.split(' ').nth(1)?.parse::<f64>().ok())
    };
    assert_eq!(
        (figures(" compute ").count(), figures("limit-").filter(|percent| *percent < 60.0).count()),
        (17, 3),
        "{said}"
    );

    driver.faults.insert("cuInit".into(), Fault::Error(999));
    let (status, said) = run_script(folder.path(), "compute", &driver).await?;
    assert_eq!((status, said.matches("FAIL").count()), (Some(1), 17), "{said}");
    Ok(())
}

#[cfg(target_arch = "x86_64")]
#[tokio::test]
async fn under_nvidias_libcuda_the_checks_pass_neither_a_missing_framework_nor_a_cap_that_does_nothing()
-> Result<()> {
    use vramshare_dev::host::libraries::{LIBCUDA, libcuda};

    let folder = tempfile::tempdir_in(checkout::state()?)?;
    let built = checkout::build(false).await?;
    hardware::write(&folder.path().join("checks"), &built).await?;
    let mut rig = vramshare_dev::Rig::new(LIBCUDA[0], &[], false).await?;
    rig.use_library(&libcuda(LIBCUDA[0]).await?, "libcuda.so.1")?;
    Driver { overhead_mib: 90, ..rig.driver.clone() }.save(&rig.path(""))?;
    vramshare_dev::run(Command::new("cp").arg(built.join("nvidia-smi-sim")).arg(rig.path("nvidia-smi")))
        .await?;
    rig.mount(&folder.path().join("checks"), "checks");
    let run = async |parts: &str| {
        let mut script = rig.command(&rig.preloads(false), "sh");
        script.args(["checks/run.sh", "results"]).args(parts.split(' '));
        let output = script.env("PATH", format!("{}:/usr/bin:/bin", rig.path("").display())).output().await?;
        let said = String::from_utf8([output.stdout, output.stderr].concat())?;
        let counts = ["PASS", "FAIL", "MISSING"].map(|verdict| said.matches(verdict).count());
        anyhow::Ok(((output.status.code(), counts), said))
    };

    // The simulated card computes nothing.
    let (verdicts, said) = run("cap").await?;
    assert_eq!(verdicts, (Some(1), [8, 1, 0]), "{said}");
    assert!(said.contains("FAIL cap proof: ") && said.contains("answer is wrong"), "{said}");
    assert!(fs::read_to_string(rig.path("results/proof.json"))?.contains(&(90 << 20).to_string()));
    assert!(fs::read_to_string(rig.path("results/cap.mapped.trace"))?.contains(" c030462b 0 "));
    let (verdicts, said) = run("managed programs loads").await?;
    assert_eq!(verdicts, (Some(3), [1, 0, 22]), "{said}");
    let table = vramshare_dev::hardware::table::table(&fs::read_to_string(rig.path("results/results.txt"))?)?;
    assert!(
        table.contains("| `cap` | context, plain,") && table.contains("| `managed` | allocation |"),
        "{table}"
    );

    fs::copy(built.join("libioctl_trace.so"), folder.path().join("checks/lib/libvramshare_preload.so"))?;
    let (verdicts, said) = run("cap managed").await?;
    assert_eq!(verdicts, (Some(1), [0, 10, 0]), "{said}");
    Ok(())
}

#[cfg(target_arch = "x86_64")]
#[tokio::test]
async fn the_suspend_checks_pass_only_on_a_driver_that_has_checkpoints() -> Result<()> {
    let folder = tempfile::tempdir_in(checkout::state()?)?;
    hardware::write(folder.path(), &checkout::build(false).await?).await?;
    for (version, verdict) in [("580.178.04", "PASS"), ("565.57.01", "FAIL")] {
        let driver =
            Driver { version: version.into(), ..Driver::new(vec![Card::new("m", 0, "Tesla T4", 15360)]) };
        let (_, said) = run_script(folder.path(), "suspend", &driver).await?;
        assert!(
            ["proof", "ctypes"].iter().all(|it| said.contains(&format!("{verdict} suspend {it}"))),
            "{said}"
        );
    }
    Ok(())
}

#[tokio::test]
async fn a_fully_booked_card_passes_only_if_the_drivers_own_memory_was_allowed_for() -> Result<()> {
    let folder = tempfile::tempdir_in(checkout::state()?)?;
    let built = checkout::build(false).await?;
    hardware::write(folder.path(), &built).await?;
    let driver = Driver { uncharged_mib: 20, ..Driver::new(vec![Card::new("m", 0, "Tesla T4", 15360)]) };
    let (status, said) = run_script(folder.path(), "full", &driver).await?;
    assert!(status == Some(0) && said.contains("PASS full 15-pods: each has 1004 MiB"), "{said}");

    // With no probe nothing is measured.
    fs::remove_file(folder.path().join("bin/vramshare-probe"))?;
    let (status, said) = run_script(folder.path(), "full", &driver).await?;
    assert_eq!((status, said.matches("they lack").count()), (Some(1), 3), "{said}");
    Ok(())
}
