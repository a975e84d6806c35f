//! Prints the reasons why an app is waiting.

use std::{mem::discriminant, time::Duration};

use heddle_am_client::{Client, Driver};

use crate::print;

/// Never returns. Prints again only when the kinds of waiting reason change, since their numbers change constantly.
pub async fn explain_waits(client: &Client, driver: &Driver) {
    let (mut reported_kinds, mut poll_interval) = (Vec::new(), Duration::from_millis(500));
    loop {
        tokio::time::sleep(poll_interval).await;
        poll_interval = Duration::from_secs(1);
        if !driver.list_executors().is_empty() {
            continue;
        }
        let Ok(app) = client.get_app(driver.app_id()).await else { continue };
        let kinds: Vec<_> = app.waiting.iter().map(|reason| discriminant(&reason.cause)).collect();
        if !kinds.is_empty() && kinds != reported_kinds && driver.list_executors().is_empty() {
            app.waiting
                .iter()
                .for_each(|reason| print::print_progress(format_args!("{} is waiting: {}", app.id, reason.message)));
            reported_kinds = kinds;
        }
    }
}
