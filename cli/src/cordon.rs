//! `cordon` and `uncordon`: close one card to new pods, or open it again.

use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use itertools::Itertools;
use kube::api::PostParams;
use vramshare_shared::{
    api::{Card, Decoded, GpuNode, GpuNodeSpec, Reservation},
    text::count,
};

use crate::{
    connection::{self, Cluster, parse_name},
    terminal::say,
};

/// The ledger of a busy node changes often, and each write is a compare-and-swap.
const ATTEMPTS: usize = 20;

const LONGEST_REASON: usize = 256;

#[derive(clap::Args)]
pub struct CardArg {
    /// The card, as NODE/INDEX or NODE/UUID; NODE/INDEX:SLICE is one MIG slice
    #[arg(value_name = "NODE/CARD", value_parser = parse_card)]
    card: (String, String),
}

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    card: CardArg,
    /// Why, for `status` and for the events of drained pods
    #[arg(long, value_name = "TEXT", value_parser = parse_reason)]
    reason: Option<String>,
}

fn parse_reason(text: &str) -> Result<String, String> {
    let is_short = text.chars().count() <= LONGEST_REASON;
    is_short
        .then(|| text.trim().to_owned())
        .ok_or(format!("a reason has at most {LONGEST_REASON} characters"))
}

fn parse_card(text: &str) -> Result<(String, String), String> {
    let (node, card) =
        text.split_once('/').ok_or("name one card, as in gpu-1/0; `kubectl cordon` closes a node")?;
    Ok((parse_name(node)?, card.to_owned()))
}

/// A card, and its node's ledger as it was read.
pub struct Chosen {
    /// As the user wrote it.
    pub name: String,
    pub uuid: String,
    pub ledger: GpuNode,
}

impl Chosen {
    /// The reservations on it, or on its slices.
    pub fn holders(&self) -> impl Iterator<Item = &Reservation> {
        let is_it = |uuid: &String| {
            *uuid == self.uuid
                || self.ledger.spec.card(uuid).is_some_and(|card| *card.physical_uuid() == self.uuid)
        };
        self.ledger.spec.reservations.iter().filter(move |held| held.cards.keys().any(is_it))
    }
}

impl CardArg {
    pub async fn read(&self, cluster: &Cluster) -> Result<Chosen> {
        let (node, card) = &self.card;
        let ledger = read_ledger(cluster, node).await?;
        let uuid =
            find(&ledger.spec, card).with_context(|| format!("cannot choose a card of node {node}"))?;
        Ok(Chosen { name: format!("{node}/{card}"), uuid, ledger })
    }

    /// `change` gets the card's UUID. Also returns whether it changed anything.
    async fn change(
        &self,
        cluster: &Cluster,
        change: impl Fn(&mut GpuNodeSpec, &str),
    ) -> Result<(Chosen, bool)> {
        let chosen = self.read(cluster).await?;
        let is_change = change_ledger(cluster, &self.card.0, |spec| change(spec, &chosen.uuid)).await?;
        Ok((chosen, is_change))
    }
}

pub async fn read_ledger(cluster: &Cluster, node: &str) -> Result<GpuNode> {
    let read =
        cluster.all::<Decoded<GpuNode>>().get_opt(node).await.context("cannot read the node's cards")?;
    let Some(Decoded { object: ledger, problem }) = read else {
        bail!("{node} is not a node with a vramshare agent; `kubectl get gpunodes` lists those");
    };
    if let Some(problem) = problem {
        bail!("the GpuNode of {node} cannot be read ({problem}); try again once its agent has repaired it");
    }
    Ok(ledger)
}

/// Returns whether anything changed.
pub async fn change_ledger(cluster: &Cluster, node: &str, change: impl Fn(&mut GpuNodeSpec)) -> Result<bool> {
    for _ in 0..ATTEMPTS {
        let before = read_ledger(cluster, node).await?;
        let mut ledger = before.clone();
        change(&mut ledger.spec);
        if ledger == before {
            return Ok(false);
        }
        match cluster
            .all::<Decoded<GpuNode>>()
            .replace(node, &PostParams::default(), &ledger.sealed().into())
            .await
        {
            Err(kube::Error::Api(status)) if status.code == 409 => {}
            written => return written.map(|_| true).context("cannot change the node's cards"),
        }
    }
    bail!("the ledger of node {node} changed {ATTEMPTS} times while this ran; try again")
}

impl Args {
    pub fn card(&self) -> &CardArg {
        &self.card
    }

    /// Also returns what to say of it. An earlier reason stays unless a new one is given.
    pub async fn close(&self, cluster: &Cluster) -> Result<(Chosen, String)> {
        let close = |spec: &mut GpuNodeSpec, uuid: &str| {
            spec.cordoned.insert(uuid.to_owned());
            spec.cordon_reasons.extend(self.reason.clone().map(|reason| (uuid.to_owned(), reason)));
            spec.cordon_reasons.retain(|uuid, reason| spec.cordoned.contains(uuid) && !reason.is_empty());
        };
        let (chosen, is_change) = self.card.change(cluster, close).await?;
        let said = format!("card {} {}cordoned", chosen.name, if is_change { "" } else { "already " });
        Ok((chosen, said))
    }
}

pub async fn cordon(args: Args, options: &connection::Options) -> Result<ExitCode> {
    let (card, said) = args.close(&options.connect().await?).await?;
    match card.holders().count() {
        pods if pods > 0 && !card.ledger.spec.cordoned.contains(&card.uuid) => {
            say(format!("{said}; it keeps its {}", count(pods, "pod")))
        }
        _ => say(said),
    }
    Ok(ExitCode::SUCCESS)
}

pub async fn uncordon(card: CardArg, options: &connection::Options) -> Result<ExitCode> {
    let open = |spec: &mut GpuNodeSpec, uuid: &str| {
        let slices =
            spec.cards.iter().filter(|card| card.physical_uuid() == uuid).map(|card| card.uuid.as_str());
        for uuid in slices.chain([uuid]) {
            spec.cordoned.remove(uuid);
            spec.cordon_reasons.remove(uuid);
        }
    };
    let (Chosen { name, uuid, ledger }, is_change) = card.change(&options.connect().await?, open).await?;
    let said = format!("card {name} {}uncordoned", if is_change { "" } else { "already " });
    match ledger.spec.card(&uuid) {
        Some(slice) if slice.slice.is_some() && ledger.spec.cordoned.contains(slice.physical_uuid()) => {
            bail!(
                "{name} stays closed, because all of its card is cordoned; uncordon {}/{}",
                card.card.0,
                slice.index
            )
        }
        Some(Card { fault: Some(fault), .. }) => say(format!("{said}; it is still withdrawn: {fault}")),
        _ => say(said),
    }
    Ok(ExitCode::SUCCESS)
}

/// The UUID of the card meant. A cordoned card that has left the node can still be named by its UUID.
fn find(spec: &GpuNodeSpec, name: &str) -> Result<String> {
    let by_index = spec.cards.iter().filter_map(|card| match name.parse() == Ok(card.index) {
        true => Some(card.physical_uuid()),
        false => (name == card.name().to_string()).then_some(&card.uuid),
    });
    let uuids = spec.cards.iter().flat_map(|card| [&card.uuid, card.physical_uuid()]).chain(&spec.cordoned);
    match &by_index.chain(uuids.filter(|uuid| uuid.eq_ignore_ascii_case(name))).unique().collect_vec()[..] {
        [uuid] => Ok(uuid.to_string()),
        [] if spec.cards.is_empty() => bail!("it has no cards"),
        [] => bail!("it has no card `{name}`, only {}", spec.cards.iter().map(|card| card.name()).join(", ")),
        uuids => bail!("index {name} has shifted between cards; name one of {}", uuids.iter().join(", ")),
    }
}

#[cfg(test)]
mod tests {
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
