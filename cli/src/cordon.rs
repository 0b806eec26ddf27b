//! `cordon` and `uncordon`: close one card to new pods, or open it again.

use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use itertools::Itertools;
use kube::api::PostParams;
use vramshare_shared::{
    api::{Decoded, GpuNode, GpuNodeSpec},
    text::count,
};

use crate::{
    connection::{self, parse_name},
    terminal::say,
};

/// The ledger of a busy node changes often, and each write is a compare-and-swap.
const ATTEMPTS: usize = 20;

#[derive(clap::Args)]
pub struct Args {
    /// The card, as NODE/INDEX or NODE/UUID
    #[arg(value_name = "NODE/CARD", value_parser = parse_card)]
    card: (String, String),
}

fn parse_card(text: &str) -> Result<(String, String), String> {
    let (node, card) =
        text.split_once('/').ok_or("name one card, as in gpu-1/0; `kubectl cordon` closes a node")?;
    Ok((parse_name(node)?, card.to_owned()))
}

pub async fn run(
    Args { card: (node, card) }: Args,
    close: bool,
    options: &connection::Options,
) -> Result<ExitCode> {
    let ledgers = options.connect().await?.all::<Decoded<GpuNode>>();
    let verb = if close { "cordoned" } else { "uncordoned" };
    for _ in 0..ATTEMPTS {
        let Some(Decoded { object: mut ledger, problem }) =
            ledgers.get_opt(&node).await.context("cannot read the node's cards")?
        else {
            bail!("{node} is not a node with a vramshare agent; `kubectl get gpunodes` lists those");
        };
        if let Some(problem) = problem {
            bail!(
                "the GpuNode of {node} cannot be read ({problem}); try again once its agent has repaired it"
            );
        }
        let spec = &mut ledger.spec;
        let uuid = find(spec, &card).with_context(|| format!("cannot choose a card of node {node}"))?;
        let is_change = if close { spec.cordoned.insert(uuid.clone()) } else { spec.cordoned.remove(&uuid) };
        if !is_change {
            say(format!("card {node}/{card} already {verb}"));
            return Ok(ExitCode::SUCCESS);
        }
        let pods = spec.reservations.iter().filter(|held| held.cards.contains_key(&uuid)).count();
        let remark = match spec.card(&uuid).and_then(|card| card.fault.as_ref()) {
            Some(fault) if !close => format!("; it is still withdrawn: {fault}"),
            _ if close && pods > 0 => format!("; it keeps its {}", count(pods, "pod")),
            _ => String::new(),
        };
        match ledgers.replace(&node, &PostParams::default(), &ledger.sealed().into()).await {
            Err(kube::Error::Api(status)) if status.code == 409 => continue,
            written => written.context("cannot change the node's cards")?,
        };
        say(format!("card {node}/{card} {verb}{remark}"));
        return Ok(ExitCode::SUCCESS);
    }
    bail!("the ledger of node {node} changed {ATTEMPTS} times while this ran; try again")
}

/// The UUID of the card meant. A cordoned card that has left the node can still be named by its UUID.
fn find(spec: &GpuNodeSpec, name: &str) -> Result<String> {
    let by_index = spec.cards.iter().filter(|card| name.parse() == Ok(card.index)).map(|card| &card.uuid);
    let uuids = spec.cards.iter().map(|card| &card.uuid).chain(&spec.cordoned);
    match &by_index.chain(uuids.filter(|uuid| uuid.eq_ignore_ascii_case(name))).unique().collect_vec()[..] {
        [uuid] => Ok(uuid.to_string()),
        [] if spec.cards.is_empty() => bail!("it has no cards"),
        [] => bail!("it has no card `{name}`, only {}", spec.cards.iter().map(|card| card.index).join(", ")),
        uuids => bail!("index {name} has shifted between cards; name one of {}", uuids.iter().join(", ")),
    }
}

#[cfg(test)]
mod tests {
    use vramshare_shared::ledger::Card;

    use super::*;

    #[test]
    fn an_index_that_a_lost_card_shares_with_another_is_refused() {
        let card = |uuid: &str, index| Card { uuid: uuid.into(), index, ..Card::default() };
        let cards = vec![card("GPU-lost", 0), card("GPU-b", 0), card("GPU-c", 1)];
        let spec = GpuNodeSpec { cards, cordoned: ["GPU-gone".to_owned()].into(), ..GpuNodeSpec::default() };
        assert!(find(&spec, "0").unwrap_err().to_string().ends_with("name one of GPU-lost, GPU-b"));
        let found = ["1", "gpu-B", "GPU-gone"].map(|name| find(&spec, name).unwrap());
        assert_eq!(found, ["GPU-c", "GPU-b", "GPU-gone"]);
    }
}
