//! The web pages in headless Chromium. Run them with `tests/browser/run`.

mod busy;
#[path = "../cluster/harness/mod.rs"]
mod harness;
mod live_pages;
mod logs;
mod webdriver;

use axum::{Router, http::HeaderMap, response::Html, routing::get};
use harness::*;
use webdriver::*;

const MARKUP: &str = "<img src=x onerror=document.title='run'>";

async fn start_signed_in_browser(cluster: &Cluster) -> Browser {
    let browser = Browser::start_session(cluster).await;
    browser.open_url(cluster.run_expecting_success(&["ui"]).await.trim()).await;
    browser.wait_for_text(&["Apps running"]).await;
    browser
}

/// Serves `routes` on a free port until the test ends, and returns the URL.
async fn serve_routes(routes: Router) -> String {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(async { axum::serve(listener, routes).await });
    url
}

#[tokio::test]
async fn a_user_follows_an_app_and_kills_it_by_keyboard() {
    let cluster = Cluster::start_with_node("").await;
    let browser = start_signed_in_browser(&cluster).await;
    browser.wait_for_text(&["Nothing is waiting", "No container has ended"]).await;
    browser.tab_to_element("Apps").await;
    browser.press_keys(ENTER).await;
    browser.wait_for_text(&["No apps yet"]).await;

    let script = format!("echo \"{MARKUP}\"; until [ -e $T/go ]; do sleep 0.05; done; echo later; sleep 600");
    let app = cluster
        .submit_spec(AppSpec { name: Some(MARKUP.into()), ..AppSpec::new([cluster.build_script_group(1, &script)]) })
        .await;
    browser.wait_for_text(&[MARKUP]).await;
    browser.tab_to_element(MARKUP).await;
    browser.press_keys(ENTER).await;
    browser.wait_for_text(&["executor 0", "of 64 MiB", "What it runs"]).await;
    browser.click_element(".timeline tbody tr:last-child a").await;
    browser.wait_for_text(&["The whole log"]).await;
    cluster.touch_file("go");
    browser.wait_for_text(&[&format!("{MARKUP}\nlater")]).await;
    assert_eq!(browser.evaluate_script("document.querySelectorAll('main img').length").await, 0);

    browser.click_element("h1 a").await;
    browser.wait_for_text(&["What it runs"]).await;
    browser.tab_to_element("Kill…").await;
    browser.press_keys(&[ENTER, TAB, ENTER].concat()).await;
    browser.wait_for_text(&["Killed by admin"]).await;
    assert_eq!(cluster.wait_for_app_end(app).await.state, AppState::Killed);
    assert_eq!(browser.take_errors().await, Vec::<Value>::new());
}

#[tokio::test]
async fn a_page_and_its_log_survive_a_restart_and_a_node_is_drained() {
    let mut cluster = Cluster::start_with_node("").await;
    let app = cluster
        .submit_group(
            cluster.build_script_group(1, "echo one; until [ -e $T/go ]; do sleep 0.05; done; echo two; exit 3"),
        )
        .await;
    let (container, browser) =
        (cluster.wait_for_executors(app, 1).await[0].id, start_signed_in_browser(&cluster).await);
    browser.open_url(&format!("{}/ui/containers/{container}", cluster.create_rest_client().url)).await;
    browser.wait_for_text(&["one", "live"]).await;
    cluster.kill_daemon("rm").await;
    browser.wait_for_text(&["reconnecting"]).await;
    cluster.touch_file("go");
    cluster.restart_daemon("rm").await;
    browser.wait_for_text(&["exited with code 3", "one\ntwo"]).await;
    assert_eq!(browser.evaluate_script("document.getElementById('log').textContent").await, "one\ntwo\n");

    browser.open_url(&format!("{}/ui/nodes/a", cluster.create_rest_client().url)).await;
    browser.click_element(".confirm button").await;
    cluster.wait_for_node_state("a", NodeState::Drained).await;
    browser.wait_for_text(&["Bring back"]).await;
    browser.click_element("#title button").await;
    cluster.wait_for_node_state("a", NodeState::Ready).await;
}

#[tokio::test]
async fn another_site_cannot_act_as_the_viewer() {
    let cluster = Cluster::start_with_node("").await;
    let (app, browser) = (
        cluster.submit_group(cluster.build_script_group(1, GATED_SCRIPT)).await,
        start_signed_in_browser(&cluster).await,
    );
    let form = format!(
        "<form method=post action={}/ui/apps/{app}/kill></form><script>document.forms[0].submit()</script>",
        cluster.create_rest_client().url
    );
    // Another port of the same host is the same site, so the browser does send the cookie.
    browser.open_url(&serve_routes(Router::new().route("/", get(Html(form)))).await).await;
    browser.wait_for_text(&["another site's page cannot make this call"]).await;
    assert!(!cluster.create_client().get_app(app).await.unwrap().state.has_ended());
}

#[tokio::test]
async fn an_apps_own_page_works_and_cannot_act_as_the_viewer() {
    let cluster = Cluster::start_with_node("").await;
    let am =
        RawAm::start_default(&cluster.create_rest_client().create_user("ada", &get_unprivileged_account()).await).await;
    let target_app = cluster.submit_group(cluster.build_script_group(1, GATED_SCRIPT)).await;
    let script = format!(
        r#"localStorage.setItem("a", "stored");
        const attempt = (path, method) => fetch(path, {{ method, credentials: "include" }}).then((response) => response.status, () => "blocked");
        Promise.all([fetch("headers").then((response) => response.text()), attempt("/ui/apps", "GET"), attempt("/ui/apps/{target_app}/kill", "POST")])
            .then((results) => (document.body.innerText = [localStorage.getItem("a"), origin, ...results].join(" | ")));"#
    );
    let page = Html(format!("<html><head></head><body><script src=/proxy/{}/script></script>", am.app));
    let url = serve_routes(
        Router::new()
            .route("/", get(page))
            .route("/script", get(([("content-type", "text/javascript")], script)))
            .route(
                "/headers",
                get(async |headers: HeaderMap| format!("{:?} {:?}", headers["cookie"], headers.get("authorization"))),
            ),
    );
    assert_eq!(am.rest.post("/am/register", json!({ "url": url.await })).await.0, 200);
    let browser = start_signed_in_browser(&cluster).await;
    browser.open_url(&format!("{}/ui/apps/{}", cluster.create_rest_client().url, am.app)).await;
    browser.click_element("a.button").await;
    let viewer = heddle_transport::get_process_account();
    browser.wait_for_text(&[&format!("stored | null | \"proxy-user={viewer}\" None | blocked | blocked")]).await;
    assert!(!cluster.create_client().get_app(target_app).await.unwrap().state.has_ended());
}
