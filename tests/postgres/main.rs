//! The store on PostgreSQL, and standby resource managers. Run it with `tests/postgres/run`.

#[path = "../cluster/harness/mod.rs"]
mod harness;
mod server;
#[path = "../cluster/store_contract.rs"]
mod store_contract;

use harness::*;
use heddle_am_client::{Overrides, Settings};
use server::Postgres;

/// A leader `rm`, a standby `standby`, and a node `a`.
async fn start_leader_and_standby(leaders_database: &str, postgres: &Postgres) -> (Cluster, RestClient) {
    let mut cluster = Cluster::start_without_nodes(&format!("--database {leaders_database} --node-timeout 10s")).await;
    cluster.add_manager("standby", &format!("--database {} --node-timeout 10s", postgres.get_url())).await;
    wait_until("both URLs", async || cluster.load_settings().url.as_slice().len() == 2).await;
    cluster.add_node("a", "").await;
    let standby =
        Settings::load(Overrides { config: Some(cluster.get_path("standby/client.toml")), ..Overrides::default() })
            .unwrap();
    (cluster, RestClient::new(standby.url.get_current_url(), standby.token.expose()))
}

async fn wait_for_role(manager: &RestClient, role: &str) {
    wait_until(role, async || manager.get("//healthz").await.1["role"] == role).await;
}

#[tokio::test]
async fn postgres_satisfies_the_store_contract() {
    let postgres = Postgres::start_server();
    store_contract::check_store_contract(postgres.get_url().parse().unwrap()).await;
}

#[tokio::test]
async fn nodes_ams_and_clients_follow_the_leader_through_two_failovers() {
    let postgres = Postgres::start_server();
    let (mut cluster, standby) = start_leader_and_standby(&postgres.get_url(), &postgres).await;
    let standby_response = standby.get("/apps").await;
    assert_eq!((standby_response.0, &standby_response.1["code"]), (503, &json!("not_leader")));
    let user = cluster.create_rest_client().create_user("tester", "nobody").await;
    let script = format!("echo before; {GATED_SCRIPT}; echo after");
    let app = cluster.submit_group(cluster.build_script_group(2, &script)).await;
    let initial_executors = cluster.wait_for_executors(app, 2).await;
    let runs = ["--unmanaged-am=true", "--unmanaged-am=false"]
        .map(|mode| cluster.build_heddle_command(&["run", mode, "sh", "-c", &script]).spawn().unwrap());
    wait_until("all four to run", async || read_lines(&cluster.get_path("ran")).len() == 4).await;

    cluster.kill_daemon("rm").await;
    cluster.assert_app_succeeds(cluster.submit_group(cluster.build_script_group(1, "")).await).await;
    assert_eq!(standby.with_token(&user.token).get("/apps").await.0, 200);
    cluster.restart_daemon("rm").await;
    wait_until("the old leader to listen", async || cluster.read_log("rm").matches("ready").count() == 2).await;
    wait_for_role(&cluster.create_rest_client(), "standby").await;
    assert!(cluster.stop_daemon("standby", Signal::TERM).await.success());
    wait_for_role(&cluster.create_rest_client(), "leader").await;

    assert_eq!(cluster.wait_for_executors(app, 2).await, initial_executors);
    cluster.touch_file("go");
    for run in runs {
        let output = run_with_timeout(run.wait_with_output()).await.unwrap();
        assert_eq!((output.status.code(), decode_text(&output.stdout)), (Some(0), "before\nafter\n".into()));
    }
    assert_eq!(cluster.assert_app_succeeds(app).await.attempt, 1);
    cluster.wait_until_idle().await;
}

#[tokio::test]
async fn a_leader_that_was_paused_commits_nothing() {
    let postgres = Postgres::start_server();
    let (cluster, standby) = start_leader_and_standby(&postgres.get_url(), &postgres).await;
    let app = cluster.submit_group(cluster.build_script_group(1, GATED_SCRIPT)).await;
    cluster.wait_for_executors(app, 1).await;
    send_signal(cluster.get_pid("rm"), Signal::STOP);
    let (old_leader, path) = (cluster.create_rest_client(), format!("/apps/{app}/kill"));
    let late_kill = tokio::spawn(async move { old_leader.post(&path, json!({})).await });
    wait_for_role(&standby, "leader").await;
    wait_until("the node to follow", async || standby.get("/nodes").await.1["items"][0]["state"] == "ready").await;
    send_signal(cluster.get_pid("rm"), Signal::CONT);
    assert_eq!(late_kill.await.unwrap().0, 503);
    wait_for_role(&cluster.create_rest_client(), "standby").await;
    cluster.touch_file("go");
    assert_eq!(cluster.assert_app_succeeds(app).await.attempt, 1);
}

#[tokio::test]
async fn a_leader_partitioned_during_a_commit_is_replaced() {
    let postgres = Postgres::start_server();
    let is_partitioned = std::sync::Arc::new(std::sync::atomic::AtomicBool::new(false));
    let flag = is_partitioned.clone();
    // The partition starts at the response to an insert, so inside a transaction, and is permanent.
    let mut has_begun = false;
    let should_drop = move |reply: &str| {
        has_begun |= flag.load(std::sync::atomic::Ordering::SeqCst) && reply.contains("INSERT 0");
        has_begun
    };
    let proxy = LossyProxy::start_proxy(&postgres.get_address(), should_drop).await;
    let (cluster, standby) = start_leader_and_standby(
        &postgres.get_url().replace(&postgres.get_address(), proxy.url.trim_start_matches("http://")),
        &postgres,
    )
    .await;
    is_partitioned.store(true, std::sync::atomic::Ordering::SeqCst);
    assert_eq!(cluster.create_rest_client().post("/apps", json!({ "unmanaged_am": true })).await.0, 503);
    wait_for_role(&standby, "leader").await;
    assert_eq!(standby.get("/apps").await.1["items"], json!([]));
    cluster.assert_app_succeeds(cluster.submit_group(cluster.build_script_group(1, "")).await).await;
}

#[tokio::test]
async fn a_database_outage_returns_503_until_it_ends() {
    let postgres = Postgres::start_server();
    let (cluster, _) = start_leader_and_standby(&postgres.get_url(), &postgres).await;
    let app = cluster.submit_group(cluster.build_script_group(1, GATED_SCRIPT)).await;
    let initial_executors = cluster.wait_for_executors(app, 1).await;
    postgres.stop_server();
    assert_eq!(cluster.create_rest_client().post("/apps", json!({ "unmanaged_am": true })).await.0, 503);
    assert_eq!(cluster.create_rest_client().post(&format!("/apps/{app}/kill"), json!({})).await.0, 503);
    postgres.resume_server();
    cluster.wait_for_node_state("a", NodeState::Ready).await;
    assert_eq!(cluster.wait_for_executors(app, 1).await, initial_executors);
    cluster.touch_file("go");
    assert_eq!(cluster.assert_app_succeeds(app).await.attempt, 1);
    assert_eq!(cluster.create_client().list_apps(Default::default()).await.unwrap().len(), 1);
}

#[tokio::test]
async fn an_emptied_database_is_refused_and_a_dump_restores_it() {
    let postgres = Postgres::start_server();
    let url = postgres.get_url();
    let secret_url = url.replace("heddle@", "heddle:hunter2@");
    let mut cluster = Cluster::start_with_node(&format!("--database {url}")).await;
    let app = cluster.assert_app_succeeds(cluster.submit_group(cluster.build_script_group(1, "")).await).await.id;
    cluster.wait_until_idle().await;
    let app = cluster.create_client().get_app(app).await.unwrap();
    postgres.run_program("pg_dump", &["--format=custom", "--file=backup", &url]);
    cluster.kill_daemon("rm").await;
    postgres.run_program("psql", &["--command=DROP SCHEMA public CASCADE; CREATE SCHEMA public", &url]);
    let stderr = cluster
        .run_expecting_failure(&["resourcemanager", "--dir", "rm", "--port", "0", "--database", &secret_url])
        .await;
    assert_contains(&stderr, &["it is empty", "pg_restore"]);
    assert!(!stderr.contains("hunter2"));
    postgres.run_program("pg_restore", &["--clean", "--if-exists", "--dbname", &url, "backup"]);
    cluster.restart_daemon("rm").await;
    assert_eq!(cluster.create_client().get_app(app.id).await.unwrap(), app);
    cluster.assert_app_succeeds(cluster.submit_group(cluster.build_script_group(1, "")).await).await;
}

#[tokio::test]
async fn a_manager_waits_for_a_database_that_is_down_at_its_start() {
    let postgres = Postgres::start_server();
    postgres.stop_server();
    let mut cluster = Cluster::empty();
    for name in ["rm", "stopped"] {
        cluster.add_daemon(name, &format!("resourcemanager --dir {name} --port 0 --database {}", postgres.get_url()));
        wait_until("an error message", async || cluster.read_log(name).contains("the database")).await;
    }
    assert!(cluster.stop_daemon("stopped", Signal::TERM).await.success());
    postgres.resume_server();
    wait_until("client.toml", async || cluster.get_path("rm/client.toml").exists()).await;
    wait_for_role(&cluster.create_rest_client(), "leader").await;
    let absent_database_url = format!("{}_absent", postgres.get_url());
    assert_contains(
        cluster
            .run_expecting_failure(&[
                "resourcemanager",
                "--dir",
                "c",
                "--port",
                "0",
                "--database",
                &absent_database_url,
            ])
            .await,
        &["absent"],
    );
}

#[tokio::test]
async fn a_leader_renews_its_lease_while_it_loads() {
    use sqlx::{Connection, PgConnection};

    let postgres = Postgres::start_server();
    let (mut cluster, _) = start_leader_and_standby(&postgres.get_url(), &postgres).await;
    cluster.add_manager("third", &format!("--database {}", postgres.get_url())).await;
    // Either standby may take over, so the client and the node must know both.
    let lists_all_managers =
        |name| std::fs::read_to_string(cluster.get_path(name)).unwrap().matches("http://").count() == 3;
    wait_until("the third URL", async || ["rm/client.toml", "rm/join-token"].into_iter().all(lists_all_managers)).await;
    let connect = async || PgConnection::connect(&postgres.get_url()).await.unwrap();
    let (mut blocker, mut observer) = (connect().await, connect().await);
    let mut read_lease = async || -> (i64, i64) {
        sqlx::query_as("SELECT epoch, beat FROM cluster").fetch_one(&mut observer).await.unwrap()
    };
    let (first_epoch, _) = read_lease().await;
    sqlx::raw_sql("BEGIN; LOCK TABLE reservations").execute(&mut blocker).await.unwrap();
    cluster.stop_daemon("rm", Signal::TERM).await;
    let (_, first_renewal_count) =
        wait_for_value("a takeover", async || Some(read_lease().await).filter(|lease| lease.0 > first_epoch)).await;
    // Ten renewals take longer than the lease lasts.
    wait_until("ten renewals", async || {
        let (epoch, renewal_count) = read_lease().await;
        assert_eq!(epoch, first_epoch + 1);
        renewal_count >= first_renewal_count + 10
    })
    .await;
    sqlx::raw_sql("COMMIT").execute(&mut blocker).await.unwrap();
    cluster.assert_app_succeeds(cluster.submit_group(cluster.build_script_group(1, "")).await).await;
    assert_eq!(read_lease().await.0, first_epoch + 1);
}

#[tokio::test]
async fn the_admin_token_is_replaced_whichever_manager_restarts() {
    let postgres = Postgres::start_server();
    let (mut cluster, standby) = start_leader_and_standby(&postgres.get_url(), &postgres).await;
    for restarted_daemon in ["standby", "rm"] {
        let old_admin = cluster.create_rest_client();
        cluster.run_expecting_success(&["token", "revoke", "admin"]).await;
        cluster.stop_daemon(restarted_daemon, Signal::TERM).await;
        if restarted_daemon == "rm" {
            wait_for_role(&standby, "leader").await;
        }
        cluster.spawn_daemon(restarted_daemon);
        for directory in ["rm", "standby"] {
            let config = cluster.get_path(&format!("{directory}/client.toml"));
            wait_until("a new token", async || !std::fs::read_to_string(&config).unwrap().contains(&old_admin.token))
                .await;
            cluster.run_expecting_success(&["--config", config.to_str().unwrap(), "apps"]).await;
        }
        assert_eq!(old_admin.get("//metrics").await.0, 401);
    }
}

#[tokio::test]
async fn secrets_and_sign_outs_apply_on_every_manager() {
    let postgres = Postgres::start_server();
    let (mut cluster, standby) = start_leader_and_standby(&postgres.get_url(), &postgres).await;
    let (leader, spec) = (
        cluster.create_rest_client(),
        json!({ "unmanaged_am": true, "executors": [{ "secret_env": { "KEY": "s3cr3t" } }] }),
    );
    let am = RawAm::with_spec(&leader, spec).await;
    let cookie = leader.open_session().await;
    leader.post_form("/ui/sign-out", &cookie, "").await;
    let get_port = |rest: &RestClient| format!("-{}=", rest.url.rsplit(':').next().unwrap());
    let standby_cookie = cookie.replacen(&get_port(&leader), &get_port(&standby), 1);
    assert_eq!(standby.get_status_with_cookie("/ui", &standby_cookie).await, 401);

    cluster.kill_daemon("rm").await;
    wait_for_role(&standby, "leader").await;
    assert_eq!(standby.get_status_with_cookie("/ui", &standby_cookie).await, 401);
    let registered = standby.with_token(&am.rest.token).post("/am/register", json!({})).await.1;
    assert_eq!(registered["spec"]["executors"][0]["secret_env"]["KEY"], "s3cr3t");
    cluster.create_client().kill_app(am.app).await.unwrap();
    let mut connection = <sqlx::PgConnection as sqlx::Connection>::connect(&postgres.get_url()).await.unwrap();
    let count_query =
        "SELECT (SELECT COUNT(*) FROM secrets) + (SELECT COUNT(*) FROM specs WHERE record LIKE '%s3cr3t%')";
    assert_eq!(sqlx::query_scalar::<_, i64>(count_query).fetch_one(&mut connection).await.unwrap(), 0);
}

#[tokio::test]
async fn a_revoked_token_stays_revoked_after_pg_restore() {
    let postgres = Postgres::start_server();
    let url = postgres.get_url();
    let mut cluster = Cluster::start_without_nodes(&format!("--database {url}")).await;
    let ada = cluster.create_rest_client().create_user("ada", "nobody").await;
    postgres.run_program("pg_dump", &["--format=custom", "--file=backup", &url]);
    cluster.run_expecting_success(&["token", "revoke", "ada"]).await;
    cluster.kill_daemon("rm").await;
    postgres.run_program("pg_restore", &["--clean", "--if-exists", "--dbname", &url, "backup"]);
    cluster.restart_daemon("rm").await;
    assert_eq!(ada.get("/whoami").await.0, 401);
}

#[tokio::test]
async fn a_released_database_loads_completely() {
    let (server, mut cluster) = (Postgres::start_server(), Cluster::unpack_released_state("postgres").await);
    server.run_program(
        "psql",
        &["--set=ON_ERROR_STOP=1", "--file", cluster.get_path("database.sql").to_str().unwrap(), &server.get_url()],
    );
    cluster.check_released_state(&format!("--database {}", server.get_url())).await;
}
