use std::process::{Command, Stdio};

use vramshare_runtime::logs::{self, Format};

const NAME: &str = "a_server_goes_on_and_ends_though_nobody_reads_its_logs";

#[tokio::test]
async fn a_server_goes_on_and_ends_though_nobody_reads_its_logs() {
    if std::env::var_os("IS_SERVER").is_some() {
        let flush = logs::init_non_blocking(Format::Text);
        for _ in 0..10_000 {
            tracing::error!("{:1000}", "");
            std::thread::yield_now();
        }
        drop(flush);
        std::process::exit(7);
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([NAME, "--nocapture"]).env("IS_SERVER", "1").stdout(Stdio::piped());
    let mut server = tokio::process::Command::from(command).kill_on_drop(true).spawn().unwrap();
    let ended = tokio::time::timeout(std::time::Duration::from_secs(60), server.wait()).await;
    assert_eq!(ended.expect("it hangs").unwrap().code(), Some(7));
}

#[test]
fn a_level_means_what_it_says_and_an_unknown_word_silences_nothing() {
    if std::env::var_os("IS_LOGGER").is_some() {
        logs::init(Format::Text);
        tracing::info!("an aside");
        return tracing::warn!("an alarm");
    }
    for (level, wanted) in
        [("warning", [false, true]), ("WARN", [false, true]), ("loud", [true; 2]), ("", [true; 2])]
    {
        let mut command = Command::new(std::env::current_exe().unwrap());
        let output = command
            .args(["a_level_means", "--nocapture"])
            .env("IS_LOGGER", "1")
            .env("RUST_LOG", level)
            .output();
        let said = String::from_utf8(output.unwrap().stdout).unwrap();
        assert_eq!(["an aside", "an alarm"].map(|line| said.contains(line)), wanted, "{level}");
    }
}
