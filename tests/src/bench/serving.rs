//! A server beside training, and small pods together, each with and without the library on the same simulated card.

use anyhow::Result;
use futures::future::try_join_all;

use super::{
    Figure, Row,
    compute::{numbers, rig},
};

const SECONDS: u32 = 15;
/// Each request is 10 ms of work, and they leave the card idle for three quarters of the time.
const SERVER: &str = "--kernel 100 --kernels 100 --pause 30000";

/// The server's options and the training's, and whether the targets apply.
const SERVERS: [(&str, &str, &str, bool); 6] = [
    ("beside kernels of 50 µs", SERVER, "--kernel 50", true),
    ("beside kernels of 1 ms", SERVER, "--kernel 1000", true),
    (
        "as a graph, beside kernels of 1 ms",
        "--kernel 100 --kernels 100 --pause 30000 --graph",
        "--kernel 1000",
        true,
    ),
    (
        "with requests of 3 ms, beside kernels of 1 ms",
        "--kernel 100 --kernels 30 --pause 9000",
        "--kernel 1000",
        false,
    ),
    ("beside graphs of 20 ms", SERVER, "--kernel 50 --graph", false),
    ("beside kernels of 40 ms", SERVER, "--kernel 40000", false),
];

const SMALL: [(&str, &str); 2] = [
    ("the CPU holds back each launch", "--kernel 20 --kernels 50 --gap 200 --pause 0"),
    ("short requests at random", "--kernel 50 --kernels 10 --pause 4000"),
];

/// The server's 99th percentile, and the percentage that the training gets of the time that the server leaves.
async fn beside(server: &str, training: &str, has_library: bool) -> Result<[f64; 2]> {
    let rig = rig().await?;
    let [round] = numbers(&rig, "", "round").await?;
    let libraries = [rig.with_terms(0, [50, 100], true)?, rig.taking_turns(1, [0, 100])?];
    let [first, second] = libraries.map(|library| if has_library { library } else { String::new() });
    let [server, training] = [("serve", server), ("busy", training)]
        .map(|(load, it)| format!("{load} {SECONDS} {it} --round {round}"));
    let ([_, p99, served], [trained]) =
        tokio::try_join!(numbers(&rig, &first, &server), numbers(&rig, &second, &training))?;
    Ok([p99, 100.0 * trained / (100.0 - served)])
}

/// The percentage of the card's time that four of them get, of which the first has a guarantee.
async fn together(load: &str, has_library: bool) -> Result<f64> {
    let rig = rig().await?;
    let [round] = numbers(&rig, "", "round").await?;
    let one = async |pod| {
        let library = if has_library {
            rig.taking_turns(pod, [if pod == 0 { 50 } else { 0 }, 100])?
        } else {
            String::new()
        };
        let [_, _, percent] =
            numbers(&rig, &library, &format!("serve 10 {load} --seed {pod} --round {round}")).await?;
        anyhow::Ok(percent)
    };
    Ok(try_join_all((0..4).map(one)).await?.iter().sum())
}

pub async fn run() -> Result<Vec<Figure>> {
    let mut figures = Vec::new();
    for (name, server, training, has_target) in SERVERS {
        eprintln!("Running a server {name} ...");
        let [_, alone, _] = numbers(&rig().await?, "", &format!("serve {SECONDS} {server}")).await?;
        let ([p99, rate], [bare_p99, bare_rate]) =
            (beside(server, training, true).await?, beside(server, training, false).await?);
        let mut delay = Figure::new(
            Row::Serving,
            format!("A critical server's p99 {name}, over alone"),
            p99 / alone,
            "×",
        )
        .with([("with no library", bare_p99 / alone), ("alone, ms", alone)]);
        let mut rate = Figure::new(
            Row::Serving,
            format!("The training's part of what a server {name} leaves"),
            rate,
            "%",
        )
        .with([("with no library", bare_rate)]);
        if has_target {
            (delay, rate) = (delay.at_most(1.2), rate.at_least(85.0));
        }
        figures.extend([delay, rate]);
    }
    for (name, load) in SMALL {
        let (with, without) = (together(load, true).await?, together(load, false).await?);
        let name = format!("Four small pods, of their rate with no library: {name}");
        let figure = Figure::new(Row::Serving, name, 100.0 * with / without, "%").at_least(95.0);
        figures.push(figure.with([("with", with), ("without", without)]));
    }
    Ok(figures)
}
