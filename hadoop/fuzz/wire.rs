#![no_main]

use std::{
    env, fs,
    sync::{LazyLock, Mutex},
};

use heddle_hadoop::fuzzing::FuzzTarget;
use tokio::runtime::{Builder, Runtime};

/// The `run` script sets these variables.
static STATE: LazyLock<Mutex<(Runtime, FuzzTarget)>> = LazyLock::new(|| {
    let [directory, corpus] = ["FUZZ_STATE", "FUZZ_CORPUS"].map(|name| env::var(name).expect(name));
    let runtime = Builder::new_current_thread().enable_all().build().expect("the runtime's settings are valid");
    let target = runtime.block_on(FuzzTarget::start(directory.as_ref()));
    for (method, frame) in target.build_sample_calls() {
        fs::write(format!("{corpus}/{method}"), frame).expect("the corpus is writable");
    }
    Mutex::new((runtime, target))
});

libfuzzer_sys::fuzz_target!(init: { LazyLock::force(&STATE); }, |bytes: &[u8]| {
    let (runtime, target) = &mut *STATE.lock().expect("a panic aborts");
    runtime.block_on(target.feed_bytes(bytes));
});
