//! Removes credentials from URLs that are shown to users.

/// Replaces the user information and the query of a URL, which may be a password or a signature.
/// It works on text, because a URL that does not parse can hold a password too.
pub fn redact_url(url: &str) -> String {
    let Some((scheme, remainder)) = url.split_once("://") else { return url.into() };
    let has_user = |(user_info, _): &(&str, &str)| {
        !user_info.contains('/') || user_info.split('/').next().is_some_and(has_password)
    };
    let (user, remainder) = remainder
        .rsplit_once('@')
        .filter(has_user)
        .map_or(("", remainder), |(_, host_and_path)| ("REDACTED@", host_and_path));
    match remainder.split_once('?') {
        Some((path, _)) => format!("{scheme}://{user}{path}?REDACTED"),
        None => format!("{scheme}://{user}{remainder}"),
    }
}

/// Whether `authority` has user information, or a colon that is not followed by a port.
fn has_password(authority: &str) -> bool {
    authority.contains('@')
        || authority.rsplit_once(':').is_some_and(|(_, port)| !port.ends_with(']') && port.parse::<u16>().is_err())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn redact_url_removes_credentials_from_malformed_urls_too() {
        for (url, expected) in [
            ("http://user:pw@127.0.0.1:bad", "http://REDACTED@127.0.0.1:bad"),
            ("https://user:p/w@host/a", "https://REDACTED@host/a"),
            ("https://user:p@w?@host/a", "https://REDACTED@host/a"),
            ("https://host/a?signature=x", "https://host/a?REDACTED"),
            ("https://host:8443/pkg@1.0/a", "https://host:8443/pkg@1.0/a"),
            ("data/a@b", "data/a@b"),
        ] {
            assert_eq!(redact_url(url), expected);
        }
    }
}
