//! What `status` shows a tenant in place of the cards: the room that its namespace could get.

use vramshare_shared::explain::NamespaceRoom;

use crate::output::{Page, cell};

pub fn render(room: &NamespaceRoom, page: &mut Page) {
    let namespace = &room.namespace;
    match &room.problem {
        Some(problem) => return page.say(&format!("Namespace {namespace} can get no share: {problem}.")),
        None if room.models.is_empty() => {
            return page.say(&format!("No node has a card that namespace {namespace} may use."));
        }
        None => page.say(&format!("What namespace {namespace} could get now:")),
    }
    let columns = if room.models.iter().any(|it| it.quota_left_mib.is_some()) { 6 } else { 5 };
    let rows = room.models.iter().map(|it| {
        let quota = it.quota_left_mib.map_or(cell("-"), cell);
        [cell(&it.model), cell(it.cards), cell(it.card_mib), cell(it.largest_mib), cell(it.free_mib), quota]
            [..columns]
            .to_vec()
    });
    let header = ["MODEL", ">CARDS", ">SIZE", ">LARGEST SHARE", ">IN ALL", ">QUOTA LEFT"];
    for line in page.table(&header[..columns], rows) {
        page.row(&line);
    }
    page.gap();
    room.quota_left_mib
        .inspect(|left| page.say(&format!("Its quota has {left} left, for all models together.")));
    room.max_per_pod_mib.inspect(|most| page.say(&format!("One pod may book {most}.")));
}
