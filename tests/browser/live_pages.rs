//! Pages show the current state, and the current user's.

use crate::{harness::*, start_signed_in_browser};

#[tokio::test]
async fn a_page_updates_around_a_selection_and_an_open_form() {
    let cluster = Cluster::start_with_node("").await;
    let (app, browser) = (
        cluster.submit_group(cluster.build_script_group(1, GATED_SCRIPT)).await,
        start_signed_in_browser(&cluster).await,
    );
    cluster.wait_for_executors(app, 1).await;
    browser.resize_viewport(375, 700).await;
    browser.open_url(&format!("{}/ui/apps/{app}", cluster.create_rest_client().url)).await;
    browser.wait_for_text(&["executor 0"]).await;
    assert_eq!(browser.evaluate_script("document.documentElement.scrollWidth <= innerWidth").await, true);
    browser.click_element(".confirm summary").await;
    browser.evaluate_script("getSelection().selectAllChildren(document.querySelector('#title .id'))").await;
    cluster.touch_file("go");
    wait_until("the end", async || {
        browser.evaluate_script("document.querySelector('h1 .badge').textContent").await == "succeeded"
    })
    .await;
    assert_eq!(browser.evaluate_script("String(getSelection())").await, app.to_string());
    assert!(!browser.read_page_text().await.contains("Kill"));
}

#[tokio::test]
async fn the_filter_form_matches_its_list_after_going_back() {
    let cluster = Cluster::start_without_nodes("").await;
    let browser = start_signed_in_browser(&cluster).await;
    browser.open_url(&format!("{}/ui/apps?search=first", cluster.create_rest_client().url)).await;
    browser.evaluate_script("document.querySelector('[name=search]').select()").await;
    browser.click_element("[name=search]").await;
    browser.press_keys(&format!("second{}", crate::webdriver::ENTER)).await;
    let state_expression =
        "[new URLSearchParams(location.search).get('search'), document.querySelector('[name=search]').value]";
    wait_until("the second list", async || {
        browser.evaluate_script(state_expression).await == json!(["second", "second"])
    })
    .await;
    browser.evaluate_script("history.back()").await;
    wait_until("the first list", async || browser.evaluate_script(state_expression).await == json!(["first", "first"]))
        .await;
}

#[tokio::test]
async fn another_tab_drops_its_log_when_a_different_user_signs_in() {
    let cluster = Cluster::start_with_node("").await;
    let app = cluster.submit_group(cluster.build_script_group(1, "echo confidential; sleep 600")).await;
    let (container, browser) =
        (cluster.wait_for_executors(app, 1).await[0].id, start_signed_in_browser(&cluster).await);
    browser.open_url(&format!("{}/ui/containers/{container}", cluster.create_rest_client().url)).await;
    browser.wait_for_text(&["confidential"]).await;
    let ada = cluster.create_rest_client().create_user("ada", "nobody").await;
    browser.evaluate_script(&format!("void open({})", ada.post("/sign-in-links", json!({})).await.1["path"])).await;
    browser.wait_for_text(&["Its log is private"]).await;
    assert!(!browser.read_page_text().await.contains("confidential"));
}
