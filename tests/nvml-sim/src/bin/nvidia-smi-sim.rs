//! A stand-in for `nvidia-smi --query-gpu` and `--query-compute-apps`, as CSV with no header and no units. It reads the
//! driver from its own folder, and refuses any other argument, so a script that would change a setting fails.

use std::process::ExitCode;

use nvml_sim::{Card, Driver};

fn of_card(driver: &Driver, index: usize, card: &Card, field: &str) -> Option<String> {
    Some(match field {
        "index" => index.to_string(),
        "uuid" => card.uuid.clone(),
        "name" => card.model.clone(),
        "driver_version" => driver.version.clone(),
        "memory.total" => card.mib.to_string(),
        "memory.reserved" => card.reserved_mib.to_string(),
        "memory.used" => (card.processes.iter().map(|process| process.bytes).sum::<u64>() >> 20).to_string(),
        "mig.mode.current" => if card.mig { "Enabled" } else { "[N/A]" }.into(),
        "ecc.errors.uncorrected.volatile.total" => card.uncorrected_ecc_errors.to_string(),
        _ => return None,
    })
}

fn rows(driver: &Driver, arguments: &[String]) -> Option<Vec<String>> {
    let [query, format] = arguments else { return None };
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
    let driver = Driver::load_with_cuda(program.parent().unwrap_or(&program))?;
    let Some(rows) = rows(&driver, &arguments) else {
        println!("the simulator does not take {arguments:?}");
        return Ok(ExitCode::from(2));
    };
    rows.iter().for_each(|row| println!("{row}"));
    Ok(ExitCode::SUCCESS)
}
