//! A container's log on its page.

use crate::{MARKUP, harness::*, start_signed_in_browser, webdriver::Browser};

async fn open_log_page(cluster: &Cluster, browser: &Browser, script: &str) {
    let app = cluster.assert_app_succeeds(cluster.submit_group(cluster.build_script_group(1, script)).await).await.id;
    let container = cluster.list_containers(app, Role::Executor).await[0].id;
    browser.open_url(&format!("{}/ui/containers/{container}", cluster.create_rest_client().url)).await;
}

async fn read_log_text(browser: &Browser) -> String {
    browser.evaluate_script("document.getElementById('log').textContent").await.as_str().unwrap_or_default().into()
}

#[tokio::test]
async fn colors_and_progress_bars_are_rendered_as_text() {
    let cluster = Cluster::start_with_node("").await;
    let browser = start_signed_in_browser(&cluster).await;
    let script = format!(r#"printf '\033[1;31m%s\033[0m\r\n10%%\r\033[K100%%\n\033]0;title\007done\n' "{MARKUP}" >&2"#);
    open_log_page(&cluster, &browser, &script).await;
    wait_until("stderr", async || read_log_text(&browser).await == format!("{MARKUP}\n100%\ndone\n")).await;
    let style = "document.querySelector('#log span span').style.cssText";
    assert_eq!(browser.evaluate_script(style).await, "font-weight: bold; color: var(--red);");
    assert_eq!(browser.evaluate_script("document.querySelectorAll('main img').length").await, 0);
    assert_eq!(browser.take_errors().await, Vec::<Value>::new());
}

#[tokio::test]
async fn a_long_log_is_paged_without_splitting_a_character() {
    let cluster = Cluster::start_with_node("").await;
    let browser = start_signed_in_browser(&cluster).await;
    open_log_page(&cluster, &browser, "echo first; yes 漢字漢字 | head -n 25000; echo last").await;
    browser.wait_for_text(&["last", "bytes are not shown", "Download"]).await;
    assert!(!read_log_text(&browser).await.contains('\u{fffd}'));
    browser.click_element("#log-pages a").await;
    let mut full_log = String::new();
    for offset in [0, 128 << 10, 256 << 10] {
        let is_last = offset == 256 << 10;
        wait_until("the page", async || {
            let page_start = browser.evaluate_script("document.getElementById('log').dataset.offset").await;
            page_start.as_str().and_then(|start| start.parse::<u64>().ok()).is_some_and(|start| start >= offset)
        })
        .await;
        browser.wait_for_text(&[if is_last { "last" } else { "Later →" }]).await;
        full_log += &read_log_text(&browser).await;
        if !is_last {
            browser.click_element("#log-pages a:nth-last-child(2)").await;
        }
    }
    assert!(
        full_log == format!("first\n{}last\n", "漢字漢字\n".repeat(25_000)),
        "the pages have {} bytes",
        full_log.len()
    );
}

#[tokio::test]
async fn a_followed_log_reports_dropped_bytes_and_read_errors() {
    let mut cluster = Cluster::start_with_node("").await;
    let script = format!("echo first; {GATED_SCRIPT}; yes 0123456789 | head -n 200000; echo last; sleep 600");
    let app = cluster.submit_group(cluster.build_script_group(1, &script)).await;
    let (container, browser) =
        (cluster.wait_for_executors(app, 1).await[0].id, start_signed_in_browser(&cluster).await);
    cluster.kill_daemon("a").await;
    browser.open_url(&format!("{}/ui/containers/{container}", cluster.create_rest_client().url)).await;
    browser.wait_for_text(&["Cannot read the log: the log is on a"]).await;
    cluster.spawn_daemon("a");
    browser.wait_for_text(&["first"]).await;
    cluster.touch_file("go");
    browser.wait_for_text(&["0123456789\nlast", "bytes are not shown"]).await;
    assert!(!browser.read_page_text().await.contains("Cannot read"));
}
