//! A stand-in for `nvidia-smi --query-gpu` and `--query-compute-apps`, as CSV with no header and no units. With no argument
//! it shows each card's memory, and with `-L` its UUID. It reads the driver from its own folder, and refuses any other argument, so a script that
//! would change a setting fails.

use std::process::ExitCode;

use driver_sim::{Card, Driver, client::Client, trap};

fn of_card(driver: &Driver, index: usize, card: &Card, field: &str) -> Option<String> {
    let [total, heap, free] = Client::sizes_of(card).ok()?.map(|bytes| bytes >> 20);
    Some(match field {
        "index" => index.to_string(),
        "uuid" => card.uuid.clone(),
        "name" => card.model.clone(),
        "driver_version" => driver.version.clone(),
        "memory.total" => total.to_string(),
        "memory.reserved" => (total - heap).to_string(),
        "memory.used" => (heap - free).to_string(),
        "memory.free" => free.to_string(),
        "mig.mode.current" => if card.mig { "Enabled" } else { "[N/A]" }.into(),
        "ecc.errors.uncorrected.volatile.total" => card.uncorrected_ecc_errors.to_string(),
        _ => return None,
    })
}

fn rows(driver: &Driver, arguments: &[String]) -> Option<Vec<String>> {
    if arguments == ["-L"] {
        let rows = driver.physical_cards().enumerate().flat_map(|(index, card)| {
            let slices = driver.slices_of(&card.uuid).enumerate().map(|(index, slice)| {
                format!("  {} Device {index}: (UUID: {})", slice.model[card.model.len()..].trim(), slice.uuid)
            });
            [format!("GPU {index}: {} (UUID: {})", card.model, card.uuid)].into_iter().chain(slices)
        });
        return Some(rows.collect());
    }
    let [query, format] = arguments else {
        let row = |(index, card): (usize, &Card)| {
            let [used, total] =
                ["memory.used", "memory.total"].map(|field| of_card(driver, index, card, field));
            Some(format!("{index}  {}  {}MiB / {}MiB", card.model, used?, total?))
        };
        return arguments.is_empty().then(|| driver.cards.iter().enumerate().map(row).collect())?;
    };
    match query.split_once('=').filter(|_| format == "--format=csv,noheader,nounits")? {
        ("--query-gpu", fields) => {
            let row = |(index, card)| {
                let cells: Option<Vec<_>> =
                    fields.split(',').map(|field| of_card(driver, index, card, field)).collect();
                Some(cells?.join(", "))
            };
            driver.cards.iter().enumerate().map(row).collect()
        }
        ("--query-compute-apps", "gpu_uuid,pid,used_memory") => {
            let all = driver
                .cards
                .iter()
                .flat_map(|card| card.processes.iter().map(move |process| (card, process)));
            Some(all.map(|(card, it)| format!("{}, {}, {}", card.uuid, it.pid, it.bytes >> 20)).collect())
        }
        _ => None,
    }
}

fn main() -> std::io::Result<ExitCode> {
    let (program, arguments) = (std::env::current_exe()?, std::env::args().skip(1).collect::<Vec<_>>());
    let folder = driver_sim::folder_of(&program);
    trap::install(folder)?;
    let driver = Driver::load_with_cuda(folder)?;
    let Some(rows) = rows(&driver, &arguments) else {
        println!("the simulator does not take {arguments:?}");
        return Ok(ExitCode::from(2));
    };
    rows.iter().for_each(|row| println!("{row}"));
    Ok(ExitCode::SUCCESS)
}
