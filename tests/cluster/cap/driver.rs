//! The library over the simulated driver, with programs that make the driver's requests themselves.

use std::process::Stdio;

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use nvml_sim::{Driver, Fault, Process};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout};
use vramshare_dev::{Rig, run};
use vramshare_probe::report::{Costs, Report};

async fn rig() -> Result<Rig> {
    Rig::new("570.86.15", &[1025], false).await
}

/// A running `driver-user`.
struct User(Child, Lines<BufReader<ChildStdout>>);

impl User {
    fn start(rig: &Rig, task: &str) -> Result<Self> {
        let mut child =
            rig.capped("driver-user").arg(task).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let lines = BufReader::new(child.stdout.take().context("it has no output")?).lines();
        Ok(Self(child, lines))
    }

    async fn answer(&mut self) -> Result<bool> {
        Ok(self.1.next_line().await?.context("it has ended")?.parse()?)
    }

    async fn take(&mut self, mib: u64) -> Result<bool> {
        self.0.stdin.as_mut().context("it has no input")?.write_all(format!("{mib}\n").as_bytes()).await?;
        self.answer().await
    }
}

/// Vulkan and the video engines allocate with no CUDA.
#[tokio::test]
async fn every_request_that_takes_card_memory_is_counted_and_host_memory_is_not() -> Result<()> {
    run(rig().await?.capped("driver-user").arg("routes")).await.map(drop)
}

#[tokio::test]
async fn the_count_equals_the_drivers_through_random_copies_mappings_exports_and_closes() -> Result<()> {
    for version in ["535.261.03", "570.86.15", "595.45.04"] {
        run(Rig::new(version, &[1025], false).await?.capped("driver-user").arg("lifetimes"))
            .await
            .context(version)?;
    }
    Ok(())
}

#[tokio::test]
async fn a_child_that_is_forked_amid_threads_and_signals_runs_and_is_still_limited() -> Result<()> {
    run(rig().await?.capped("driver-user").arg("storm")).await.map(drop)
}

#[tokio::test]
async fn of_two_processes_that_race_for_the_last_bytes_one_is_refused() -> Result<()> {
    let rig = rig().await?;
    for _ in 0..10 {
        let (mut first, mut second) = (User::start(&rig, "take")?, User::start(&rig, "take")?);
        assert!(first.take(2).await? && second.take(2).await?);
        let won = tokio::try_join!(first.take(600), second.take(600))?;
        assert_ne!(won.0, won.1);
        tokio::try_join!(first.0.kill(), second.0.kill())?;
    }
    Ok(())
}

#[tokio::test]
async fn a_process_that_is_killed_in_the_middle_of_its_requests_leaks_nothing() -> Result<()> {
    let rig = rig().await?;
    for _ in 0..50 {
        let mut victim = User::start(&rig, "churn")?;
        assert!(victim.answer().await?);
        victim.0.kill().await?;
    }
    assert!(User::start(&rig, "take")?.take(1024).await?);
    Ok(())
}

#[tokio::test]
async fn a_stopped_process_keeps_its_memory_and_holds_up_nobody() -> Result<()> {
    let rig = rig().await?;
    let (mut stopped, mut other) = (User::start(&rig, "take")?, User::start(&rig, "take")?);
    assert!(stopped.take(600).await?);
    kill(Pid::from_raw(stopped.0.id().context("it has ended")? as i32), Signal::SIGSTOP)?;
    assert_eq!([other.take(600).await?, other.take(400).await?], [false, true]);
    Ok(())
}

#[tokio::test]
async fn a_process_that_cannot_reach_the_table_is_still_held_to_the_share() -> Result<()> {
    let rig = rig().await?;
    std::fs::write(rig.path("usage"), "cut short")?;
    let mut user = User::start(&rig, "take")?;
    assert_eq!([user.take(600).await?, user.take(600).await?], [true, false]);
    Ok(())
}

#[tokio::test]
async fn no_more_is_shown_free_than_the_card_has_and_the_drivers_own_refusal_costs_nothing() -> Result<()> {
    let mut rig = rig().await?;
    rig.driver.cards[0].processes.push(Process::new(1, 16384 - 400 - 500));
    rig.driver.save(&rig.path(""))?;
    assert_eq!(run(rig.capped("gpu-use").arg("info")).await?, "total 1025 MiB, free 200 MiB\n");

    let mut user = User::start(&rig, "take")?;
    assert_eq!([user.take(600).await?, user.take(500).await?], [false, true]);
    Ok(())
}

async fn probe(mib: u64, edit: impl FnOnce(&mut Driver)) -> Result<(Vec<Report>, String)> {
    let mut rig = Rig::new("570.86.15", &[mib], false).await?;
    edit(&mut rig.driver);
    rig.driver.save(&rig.path(""))?;
    let answer = rig.probe(false).await?;
    assert_eq!(nvml_sim::exhaustions(&rig.path(""))?, [""; 0]);
    Ok(answer)
}

#[tokio::test]
async fn the_probe_measures_what_no_request_shows_and_what_nvml_puts_down_to_nobody() -> Result<()> {
    for (overhead, uncharged, foreign_pids) in [(0, 0, false), (120, 9, false), (0, 30, true)] {
        let (reports, said) = probe(1536, |driver| {
            (driver.overhead_mib, driver.uncharged_mib) = (overhead, uncharged);
            driver.pid_offset = if foreign_pids { 5_000_000 } else { 0 };
            driver.cards[0].processes.push(Process::new(1, 9000));
        })
        .await?;
        let costs = Costs { overhead: overhead << 20, uncharged: uncharged << 20, foreign_pids };
        assert!(reports.contains(&Report::Measured(costs)), "{reports:?}");
        assert_eq!(reports.last(), Some(&Report::LimitHolds), "{said}");
    }
    Ok(())
}

#[tokio::test]
async fn the_probe_needs_little_more_than_a_context_and_says_when_it_has_less() -> Result<()> {
    for (mib, verdict) in [(200, Report::NoRoom), (400, Report::NoRoom), (432, Report::LimitHolds)] {
        assert_eq!(probe(mib, |_| {}).await?.0.last(), Some(&verdict), "{mib}");
    }
    Ok(())
}

#[tokio::test]
async fn the_probe_proves_the_cap_alone_where_a_compute_limit_does_not_hold() -> Result<()> {
    // The library cannot tell which card a launch is for.
    let (reports, said) =
        probe(1536, |driver| _ = driver.faults.insert("cuCtxGetId".into(), Fault::Error(801))).await?;
    assert!(reports.contains(&Report::Proved) && !reports.contains(&Report::LimitHolds), "{reports:?}");
    assert!(said.starts_with("a program with a limit of 20% got "), "{said}");
    Ok(())
}

#[tokio::test]
async fn the_probe_fails_on_a_driver_that_the_library_does_not_know_and_places_a_crash() -> Result<()> {
    let (_, said) = probe(1536, |driver| driver.version = "525.147.05".into()).await?;
    assert_eq!(said, "NVML shows 16384 MiB under a cap of 1536 MiB\n");

    let crashes = |driver: &mut Driver| _ = driver.faults.insert("cuMemCreate".into(), Fault::Crash);
    let (reports, said) = probe(1536, crashes).await?;
    assert_eq!(reports.last(), Some(&Report::Step("using virtual memory".into())));
    assert!(said.contains("SIGSEGV"), "{said}");
    Ok(())
}
