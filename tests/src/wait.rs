//! Waiting for a condition.

use std::time::Duration;

use anyhow::{Result, anyhow};
use tokio::time::{Instant, sleep, timeout_at};

/// Long enough for a busy two-core machine. A passing test never waits it out.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// Repeats `check` until it succeeds. After `limit`, fails with the last reason that it gave.
pub async fn until<T>(what: &str, limit: Duration, mut check: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    let deadline = Instant::now() + limit;
    let mut pause = Duration::from_millis(20);
    let mut reason = anyhow!("the check never finished");
    while Instant::now() < deadline {
        match timeout_at(deadline, check()).await {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(error)) => reason = error,
            Err(_) => break,
        }
        sleep(pause).await;
        pause = (pause * 2).min(Duration::from_millis(250));
    }
    Err(reason.context(format!("waited {} s for {what}", limit.as_secs())))
}

#[cfg(test)]
mod tests {
    use anyhow::bail;

    use super::*;

    #[tokio::test]
    async fn giving_up_names_the_condition_and_the_last_reason() {
        let waited = until::<()>("rain", Duration::from_millis(50), async || bail!("the sky is clear")).await;
        assert_eq!(format!("{:#}", waited.unwrap_err()), "waited 0 s for rain: the sky is clear");
    }
}
