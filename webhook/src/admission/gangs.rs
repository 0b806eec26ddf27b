//! Reading the object that has the size of a pod's gang. It is not watched, as its kind may not be installed.

use std::time::Duration;

use kube::Client;
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout};
use vramshare_shared::request::{Denial, Gang};

/// An object that is applied together with its pods may be stored a moment after the first of them.
const PATIENCE: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(200);
const TIMEOUT: Duration = Duration::from_secs(3);

/// Null if there is none. A pod that was let through after an error could start without its gang, so that is a denial.
pub async fn read(client: &Client, gang: &Gang, namespace: &str) -> Result<Value, Denial> {
    let (paths, began) = (gang.paths(namespace), Instant::now());
    let find = async {
        while !paths.is_empty() && began.elapsed() < PATIENCE {
            for path in &paths {
                match client.request(http::Request::get(path).body(Vec::new())?).await {
                    Err(kube::Error::Api(status)) if status.code == 404 => {}
                    read => return Ok(read?),
                }
            }
            sleep(POLL).await;
        }
        anyhow::Ok(Value::Null)
    };
    let found = timeout(TIMEOUT, find).await.map_err(Into::into).flatten();
    found.map_err(|error| Denial(format!("cannot read the pod's {gang} ({error}); try again")))
}
