//! Prints one frame of every message between the resource manager, a node manager and a supervisor.
//!
//! It is written against the first release, and `write-frames` builds it there.

use heddle_nodemanager::orders::{Inventory, Notice, Order, Policy, Process};
use heddle_protocol::{node_stream::*, tokens::Secret, *};
use heddle_transport::Access;

fn print_frames<T: serde::Serialize>(kind: &str, messages: impl IntoIterator<Item = T>) {
    for message in messages {
        println!("{kind} {}", serde_json::to_string(&message).expect("messages are plain data"));
    }
}

fn main() {
    let (name, time, span) = (Name::literal, Timestamp::from_millis(1_800_000_000_123), Span::from_secs);
    let app = AppId { stamp: 1_800_000_000_000, number: 7 };
    let (id, slot) = (app.attempt(2).container(3, 41), Some(Slot { group: name("worker"), index: 4 }));
    let resources = Resources::new(Cpus(500), Bytes::mib(64)).with(name("gpu"), 2);
    let (account, cause) = (Account { name: name("nobody"), admin: false }, StopCause::new(LossKind::Preempted, "cause"));
    let reason = LossReason {
        exit_code: Some(3),
        signal: Some(9),
        peak_memory_bytes: Some(1024),
        stderr_tail: Some("tail".into()),
        output_bytes: Some(12),
        ..LossReason::new(LossKind::Exited, "message", name("a"), time)
    };
    let report = Report { id, slot: slot.clone(), gpus: vec![0, 3], started: Some(Exec { pid: 99, at: time }), ended: Some(reason) };
    let usage = vec![(id, Usage { cpus: Cpus(250), memory_bytes: 1, peak_memory_bytes: 2 })];
    let signalling = Signalling { id, signal: Signal::Usr1, sender: name("ada") };
    let (env, secret) = (Env::from([("K".into(), "v".into())]), Secret::new("k".repeat(32)));
    let file = FileSpec { name: Some("data".into()), unpack: true, sha256: Some("0".repeat(64)), modified: Some(time), ..FileSpec::new("file:///data.tgz") };
    let profile = Profile {
        url: "http://127.0.0.1:1".into(),
        resources: resources.clone(),
        labels: [(name("zone"), name("east"))].into(),
        rack: Some(name("rack-1")),
        isolation: "cgroup v2".into(),
        boot_id: "boot".into(),
        ..Profile::new(name("a"), secret.clone())
    };
    let hello = Hello { trouble: Some("trouble".into()), public_key: Some("key".into()), ..Hello::new(profile, vec![report.clone()]) };
    print_frames("from_node", [
        FromNode::Hello(Box::new(hello)),
        FromNode::Heartbeat,
        FromNode::Accounts(vec![account.clone()]),
        FromNode::Report(report.clone()),
        FromNode::Usage(usage.clone()),
        FromNode::Trouble(Some("trouble".into())),
        FromNode::IdleApps(vec![app]),
    ]);

    let containers = vec![Expected { id, launched: true, stop: Some(cause.clone()) }];
    let launch = Launch {
        env: env.clone(),
        working_dir: Some("/work".into()),
        timeout: Some(span(60)),
        slot: slot.clone(),
        hold_output: true,
        files: vec![file.clone()],
        app_dir: true,
        ..Launch::new(["program", "argument"])
    };
    let owner = Owner { user: name("ada"), account: account.clone(), preserve_files: true };
    print_frames("to_node", [
        ToNode::Certificate("chain".into()),
        ToNode::Welcome(Box::new(Welcome { session: SessionId(5), now: time, heartbeat: span(3), grant_timeout: span(60), containers })),
        ToNode::Refused(Problem::new(Code::Conflict, "detail")),
        ToNode::Heartbeat { now: time },
        ToNode::Accounts(vec![account.clone()]),
        ToNode::LaunchAm(Box::new(AmLaunch { id, owner, resources: resources.clone(), launch, amrm_token: secret.clone() })),
        ToNode::Stop { id, cause: cause.clone() },
        ToNode::Stored(vec![id]),
        ToNode::Signal(signalling.clone()),
        ToNode::AppsOver(vec![app]),
    ]);

    let policy = Policy {
        node: name("a"),
        shared_account: Some(name("nobody")),
        kill_grace: span(5),
        log_cap: Bytes::mib(64),
        cache_size: Bytes::gib(20),
        max_processes: 4096,
        env: env.clone(),
        open_files: Some(1024),
        executable: "/proc/1/exe".into(),
    };
    let process = Process {
        id,
        slot,
        user: name("ada"),
        account,
        gpus: vec![0, 3],
        files: vec![file],
        uploads: Some(Access { url: "http://127.0.0.1:1".parse().expect("it is a URL"), token: secret, ca: None }),
        preserve_files: true,
        resources,
        command: vec!["program".into()],
        built_in: true,
        env,
        working_dir: Some("/work".into()),
        timeout: Some(span(60)),
        hold_output: true,
        app_dir: true,
    };
    print_frames("order", [
        Order::Configure(policy),
        Order::Launch(Box::new(process)),
        Order::Stop { id, cause },
        Order::Forget(id),
        Order::Signal(signalling),
        Order::ClearApp(app),
        Order::EmptyCache,
        Order::Watch(id),
        Order::Read { id, stream: LogStream::Stderr, offset: 8 },
    ]);
    print_frames("notice", [
        Notice::Inventory(Inventory { version: 1, isolation: "cgroup v2".into(), containers: vec![report.clone()] }),
        Notice::Report(report),
        Notice::Output(id),
        Notice::Usage(usage),
    ]);
}
