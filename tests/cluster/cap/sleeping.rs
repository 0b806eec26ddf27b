//! The library's side of a suspension, with no cluster.

use std::{fs, process::Stdio};

use anyhow::{Context, Result};
use nvml_sim::{Driver, Process};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};
use vramshare_cap::{Sleep, file, sleep::Obstacle};
use vramshare_dev::{Rig, run};
use vramshare_probe::Orders;

const MIB: u64 = 1 << 20;

struct Program(Child, Lines<BufReader<ChildStdout>>);

impl Program {
    fn start(command: &mut Command) -> Result<Self> {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let lines = BufReader::new(child.stdout.take().context("no output")?).lines();
        Ok(Self(child, lines))
    }

    async fn notebook(rig: &Rig, mib: u64) -> Result<Self> {
        let library = rig.path(file::LIBRARY).display().to_string();
        let mut program = Self::start(&mut rig.gpu_use(&library, &format!("notebook {mib}")))?;
        assert_eq!(program.hear().await?, format!("it holds {mib} MiB"));
        Ok(program)
    }

    async fn hear(&mut self) -> Result<String> {
        tokio::time::timeout(std::time::Duration::from_secs(60), self.1.next_line())
            .await??
            .context("it has ended")
    }

    async fn tell(&mut self) -> Result<()> {
        Ok(self.0.stdin.as_mut().context("no input")?.write_all(b"\n").await?)
    }

    async fn run_cell(&mut self) -> Result<()> {
        self.tell().await?;
        assert!(self.hear().await?.contains("found its data"));
        Ok(())
    }
}

async fn simulated() -> Result<(Rig, Orders)> {
    let rig = Rig::new("580.178.04", &[2048], false).await?;
    let orders = Orders::prepare(&rig.path(""), 2048 * MIB)?;
    Ok((rig, orders))
}

fn held_on_the_card(rig: &Rig) -> Result<u64> {
    Ok(Driver::load_with_cuda(&rig.path(""))?.cards[0].processes.iter().map(|it| it.bytes / MIB).sum())
}

#[tokio::test]
async fn a_pods_processes_go_together_wake_one_by_one_and_cannot_take_each_others_room() -> Result<()> {
    let (rig, orders) = simulated().await?;
    let [mut first, mut second] = [Program::notebook(&rig, 512).await?, Program::notebook(&rig, 256).await?];
    orders.suspend()?;
    assert_eq!((held_on_the_card(&rig)?, orders.summary()?.asleep), (0, 1432 * MIB));
    let library = rig.path(file::LIBRARY).display().to_string();
    for (mib, code) in [(286, 2), (284, 0)] {
        assert_eq!(rig.gpu_use(&library, &format!("memory {mib}")).output().await?.status.code(), Some(code));
    }
    first.run_cell().await?;
    assert_eq!(held_on_the_card(&rig)?, 812);
    second.run_cell().await?;
    assert_eq!(Sleep(&orders.words(file::SLEEP)?).history().wakes, 2);

    // A stopped process cannot agree, so the other stays too.
    orders.wait_for("become idle", |pod| Ok((pod.idle_seconds > 0).then_some(())))?;
    run(Command::new("kill").arg("-STOP").arg(second.0.id().context("it has ended")?.to_string())).await?;
    assert!(!orders.order()?);
    assert_eq!(held_on_the_card(&rig)?, 1368);
    first.run_cell().await
}

#[tokio::test]
async fn a_process_at_work_refuses_an_order_for_the_idle_and_is_stopped_between_two_calls_by_any_other()
-> Result<()> {
    let (rig, orders) = simulated().await?;
    let mut busy =
        Program::start(&mut rig.gpu_use(&rig.path(file::LIBRARY).display().to_string(), "busy 600"))?;
    busy.hear().await?;
    assert!(!orders.order_after(1)?);
    for wakes in 1..=3 {
        assert!(orders.order_after(0)?);
        orders.wait_for("wake", |pod| {
            let has_woken = Sleep(&orders.words(file::SLEEP)?).history().wakes == wakes;
            Ok((has_woken && !pod.is_restoring).then_some(()))
        })?;
    }
    assert!(busy.0.try_wait()?.is_none());
    Ok(())
}

#[tokio::test]
async fn no_restore_begins_while_an_outsider_fills_the_card() -> Result<()> {
    let (rig, orders) = simulated().await?;
    let mut notebook = Program::notebook(&rig, 512).await?;
    orders.suspend()?;
    let mut full = rig.driver.clone();
    full.cards[0].processes.push(Process::new(1, 15984 - 814));
    full.save(&rig.path(""))?;
    notebook.tell().await?;
    orders.wait_for("get its call", |pod| Ok((pod.called > 0).then_some(())))?;
    // This takes as long as many of its looks at the card.
    assert!(run(&mut rig.gpu_use("", "restore 256")).await.is_ok());
    assert_eq!(orders.summary()?.called, 844 * MIB);
    rig.driver.save(&rig.path(""))?;
    assert!(notebook.hear().await?.contains("found its data"));
    assert_eq!(nvml_sim::exhaustions(&rig.path(""))?, [""; 0]);
    Ok(())
}

#[tokio::test]
async fn a_containers_memory_limit_must_have_room_for_the_copy() -> Result<()> {
    for (limit, obstacle) in [("1200000000", Some(Obstacle::HostMemory)), ("1300000000", None), ("max", None)]
    {
        let (mut rig, orders) = simulated().await?;
        let cgroup = tempfile::tempdir()?;
        fs::set_permissions(cgroup.path(), std::os::unix::fs::PermissionsExt::from_mode(0o755))?;
        for (name, text) in
            [("max", limit), ("current", "500000000"), ("stat", "file 9\ninactive_file 400000000\n")]
        {
            fs::write(cgroup.path().join(format!("memory.{name}")), text)?;
        }
        rig.mount(cgroup.path(), "/sys/fs/cgroup");
        let mut notebook = Program::notebook(&rig, 512).await?;
        assert_eq!((orders.order()?, orders.summary()?.obstacle), (obstacle.is_none(), obstacle), "{limit}");
        notebook.run_cell().await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_program_that_is_linked_to_libcuda_wakes() -> Result<()> {
    for flags in [["-pie", "-Wl,-z,lazy"], ["-pie", "-Wl,-z,now,-z,relro"], ["-no-pie", "-fno-plt"]] {
        let (rig, orders) = simulated().await?;
        let mut gcc = Command::new("gcc");
        gcc.current_dir(rig.path("")).args(["-Wall", "-Werror", "-fPIC", "-o", "linked"]).args(flags);
        let source = vramshare_dev::host::checkout::root().join("tests/cluster/compute/linked.c");
        run(gcc.arg(source).args(["-L.", "-l:libcuda.so.1", "-ldl"])).await?;
        let library = rig.path(file::LIBRARY).display().to_string();
        let mut program = Program::start(rig.command(&library, rig.path("linked")).arg("sleeper"))?;
        orders.suspend()?;
        program.tell().await?;
        assert!(program.0.wait().await?.success(), "{flags:?}");
    }
    Ok(())
}

#[tokio::test]
async fn the_proof_passes_only_where_the_driver_suspends() -> Result<()> {
    for (driver, wanted) in [("580.178.04", "\"suspends\""), ("565.57.01", "DriverRefused")] {
        let rig = Rig::new(driver, &[1536], false).await?;
        let mut probe = rig.command("", rig.path("built/vramshare-probe"));
        let output = probe
            .arg(rig.path(""))
            .args(["libcuda.so.1", "libnvidia-ml.so.1", "suspension"])
            .output()
            .await?;
        let said = String::from_utf8([output.stdout, output.stderr].concat())?;
        assert!(said.lines().last().is_some_and(|line| line.contains(wanted)), "{said}");
    }
    Ok(())
}

/// NVIDIA's libcuda carries out a whole checkpoint and restore over the simulated kernel driver.
async fn under_nvidias_libcuda(case: &str, obstacle: Option<Obstacle>) -> Result<()> {
    let rig = super::nvidia::newest(&[1024]).await?;
    // A checkpoint touches each card that the process sees.
    Driver { cards: rig.driver.cards[..1].into(), ..rig.driver.clone() }.save(&rig.path(""))?;
    let orders = Orders::prepare(&rig.path(""), 1024 * MIB)?;
    let libcuda = vramshare_dev::host::libraries::libcuda(&rig.driver.version).await?.join("libcuda.so.1");
    let symbols = run(Command::new("nm").args(["--dynamic", "--defined-only"]).arg(libcuda)).await?;
    let exports = symbols
        .lines()
        .filter_map(|line| Some(line.split_once(" T ")?.1))
        .filter(|it| !it.starts_with("cudbg"));
    fs::write(rig.path("exports"), exports.collect::<Vec<_>>().join("\n"))?;
    fs::write(rig.path("program.py"), include_str!("sleeping_program.py"))?;
    let mut python = rig.command(&rig.preloads(true), "/usr/bin/python3");
    let mut program = Program::start(python.args(["program.py", case]).env("PYTHONPATH", "bindings"))?;
    while program.hear().await? == "idle" {
        match obstacle {
            None => orders.suspend()?,
            some => assert_eq!((orders.order()?, orders.summary()?.obstacle), (false, some)),
        }
        assert_eq!(held_on_the_card(&rig)? == 0, obstacle.is_none());
        program.tell().await?;
    }
    assert!(program.0.wait().await?.success(), "{case}");
    Ok(())
}

#[tokio::test]
async fn every_function_of_nvidias_libcuda_passes_the_gate_and_any_first_call_wakes() -> Result<()> {
    for case in ["every_function", "first_calls", "threads", "exit_asleep"] {
        under_nvidias_libcuda(case, None).await.context(case)?;
    }
    Ok(())
}

#[tokio::test]
async fn a_process_with_managed_or_shared_memory_is_not_suspended() -> Result<()> {
    under_nvidias_libcuda("managed", Some(Obstacle::ManagedMemory)).await?;
    under_nvidias_libcuda("shared", Some(Obstacle::SharedMemory)).await
}
