//! YARN's launch contexts. Each is stored and sent as a launch of `heddle hadoop-launch`, which every version of a node
//! can run. A current supervisor does not run that subcommand: it writes the files that [`GENERATOR`] returns, and runs
//! `bash -e SCRIPT`.

mod context;
mod generator;
mod process;
mod programs;
mod script;

use base64::{Engine, engine::general_purpose::STANDARD};
use heddle_protocol::{Env, FileSpec, Launch, Timestamp};

use self::context::{CONTEXT_VARIABLE, Context, OWN_DIRECTORY, SUBCOMMAND};
pub use self::{generator::GENERATOR, process::run_launch_process};
use crate::{
    exception::{RemoteException, Result},
    wire::sasl::{AMRM_TOKEN_KIND, USER_TOKEN_KIND},
    wire::{self, Credentials, LaunchContext, Token},
};

const PLAIN_FILE: i32 = 2;
const PATTERN: i32 = 3;

pub(crate) fn translate_launch_context(context: Option<LaunchContext>) -> Result<Launch> {
    let context = context.ok_or_else(|| RemoteException::from_missing_field("launch context"))?;
    let mut credentials = Credentials::from_bytes(context.credentials())?;
    // Spark passes on every token that it has, and an executor needs neither of these.
    let is_private =
        |token: &Token| token.kind() == AMRM_TOKEN_KIND || token.kind() == USER_TOKEN_KIND && !token.is_delegation();
    credentials.tokens.retain(|entry| entry.token.as_ref().is_some_and(|token| !is_private(token)));
    let env: Env = context.env.iter().map(|variable| (variable.name().into(), variable.value().into())).collect();
    // The node needs these to fetch from S3.
    let mut secret_env: Env = env.clone().into_iter().filter(|(name, _)| name.starts_with("AWS_")).collect();
    let (mut files, mut jars, mut resource_names) = (Vec::new(), Vec::new(), Vec::new());
    for linked in context.resources {
        let (resource, name) = (linked.resource.clone().unwrap_or_default(), linked.name().to_owned());
        let file = FileSpec { name: linked.name, ..build_file_spec(&resource)? };
        let path = resource.url.as_ref().map_or("", |url| url.path());
        if resource.kind() == PATTERN && path.to_lowercase().ends_with(".jar") {
            let jar_path = format!("{OWN_DIRECTORY}/jars/{}", jars.len());
            files.push(FileSpec { name: Some(jar_path.clone()), unpack: false, ..file.clone() });
            jars.push((jar_path, format!("{name}/{}", path.rsplit('/').next().unwrap_or_default())));
        }
        resource_names.push(file.get_name().into());
        files.push(file);
    }
    let stored_context = Context {
        env,
        command: context.commands.join(" "),
        credentials: STANDARD.encode(credentials.to_bytes()),
        jars,
        resource_names,
    };
    stored_context.check_size().map_err(RemoteException::new)?;
    // Clients put passwords in variables and in commands too, so the whole context is a secret.
    secret_env.insert(CONTEXT_VARIABLE.into(), serde_json::to_string(&stored_context).expect("it is plain data"));
    Ok(Launch {
        secret_env,
        files,
        app_dir: true,
        outputs: Some(Vec::new()),
        ..Launch::new([Launch::SELF_EXECUTABLE, SUBCOMMAND])
    })
}

fn build_file_spec(resource: &wire::LocalResource) -> Result<FileSpec> {
    let url = resource.url.clone().unwrap_or_default();
    let modified = u64::try_from(resource.modified()).ok().filter(|millis| *millis > 0).map(Timestamp::from_millis);
    let (base, modified) = match url.scheme() {
        "file" => ("file:///".into(), modified),
        "hdfs" if url.port() > 0 => (format!("hdfs://{}:{}/", url.host(), url.port()), modified),
        "hdfs" => (format!("hdfs://{}/", url.host()), modified),
        "s3a" | "s3" => (format!("s3://{}/", url.host()), None),
        other => {
            return Err(RemoteException::new(format!(
                "Heddle cannot fetch {other}:// files; stage the app on hdfs://, s3a:// or file://"
            )));
        }
    };
    let mut source = url::Url::parse(&base).map_err(|_| RemoteException::from_missing_field("resource URL"))?;
    source.set_path(&url.path().replace('%', "%25"));
    // YARN does not unpack Zstandard archives.
    let is_archive =
        FileSpec::find_archive_suffix(&url.path().to_lowercase()).is_some_and(|suffix| !suffix.ends_with(".zst"));
    Ok(FileSpec { unpack: is_archive && resource.kind() != PLAIN_FILE, modified, ..FileSpec::new(source) })
}

#[cfg(test)]
mod tests {
    use heddle_protocol::{
        Name,
        tokens::{Key, Secret, UserClaims},
    };

    use super::*;

    #[test]
    fn a_value_that_exec_would_reject_is_rejected_at_translation() {
        let long_text = "x".repeat(140_000);
        let env = vec![wire::Variable { name: Some("LONG".into()), value: Some(long_text.clone()) }];
        for (context, expected_text) in [
            (LaunchContext { env, ..LaunchContext::default() }, "the variable LONG"),
            (LaunchContext { commands: vec![long_text], ..LaunchContext::default() }, "the command has 140000 bytes"),
            (
                LaunchContext { credentials: Some(build_credentials(200_000)), ..LaunchContext::default() },
                "credentials",
            ),
        ] {
            let message = translate_launch_context(Some(context)).unwrap_err().message;
            assert!(message.contains(expected_text), "{message}");
        }
    }

    fn build_credentials(token_bytes: usize) -> Vec<u8> {
        let mut credentials = Credentials::default();
        credentials.add_token(Token::from_heddle_token(
            &format!("{}.b", "a".repeat(token_bytes)),
            "HDFS_DELEGATION_TOKEN",
            "",
        ));
        credentials.to_bytes()
    }

    #[test]
    fn no_token_of_the_user_or_the_am_reaches_a_container() {
        let mut credentials = Credentials::default();
        [USER_TOKEN_KIND, "HDFS_DELEGATION_TOKEN", AMRM_TOKEN_KIND]
            .into_iter()
            .for_each(|kind| credentials.add_token(Token::from_heddle_token("a.b", kind, "")));
        let key = Key::new(&Secret::new("k".repeat(32))).unwrap();
        for id in ["delegation-1", "token-1"] {
            credentials.add_token(Token::from_heddle_token(
                &key.sign(&UserClaims { jti: Name::from_static(id), created: 0 }),
                USER_TOKEN_KIND,
                "",
            ));
        }
        let launch = translate_launch_context(Some(LaunchContext {
            credentials: Some(credentials.to_bytes()),
            ..LaunchContext::default()
        }))
        .unwrap();
        let context: Context = serde_json::from_str(&launch.secret_env[CONTEXT_VARIABLE]).unwrap();
        assert_eq!(
            Credentials::from_bytes(&STANDARD.decode(context.credentials).unwrap()).unwrap().tokens,
            [1, 3].map(|kept| credentials.tokens[kept].clone())
        );
    }
}
