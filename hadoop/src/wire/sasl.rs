//! DIGEST-MD5 (RFC 2831), by which a client proves that it has a token without sending it.
//!
//! A Hadoop token's identifier is a Heddle token's claims, and its password is their signature. So the server can
//! compute the password, and needs no password table.

use std::collections::HashMap;

use base64::{
    Engine,
    engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD},
};
use heddle_protocol::{
    UserToken,
    tokens::{Key, Secret, UserClaims},
};
use md5::{Digest, Md5};
use subtle::ConstantTimeEq;

use crate::wire::Token;

pub const USER_TOKEN_KIND: &str = "RM_DELEGATION_TOKEN";
pub const AMRM_TOKEN_KIND: &str = "YARN_AM_RM_TOKEN";
pub const NODE_TOKEN_KIND: &str = "NMToken";
pub const CONTAINER_TOKEN_KIND: &str = "ContainerToken";

impl Token {
    pub fn from_heddle_token(token: &str, kind: &str, service: &str) -> Self {
        let (claims, signature) = token.rsplit_once('.').unwrap_or((token, ""));
        Self {
            identifier: Some(claims.into()),
            password: Some(signature.into()),
            kind: Some(kind.into()),
            service: Some(service.into()),
        }
    }

    /// Whether this is a delegation token, which is meant to be passed on, unlike the token that a user signs in with.
    pub fn is_delegation(&self) -> bool {
        let claims = self
            .identifier()
            .rsplit(|byte| *byte == b'.')
            .next()
            .and_then(|encoded_claims| URL_SAFE_NO_PAD.decode(encoded_claims).ok());
        let claims = claims.and_then(|json| serde_json::from_slice::<UserClaims>(&json).ok());
        claims.is_some_and(|claims| claims.jti.as_str().starts_with(UserToken::DELEGATION_ID_PREFIX))
    }

    pub fn to_heddle_token(&self) -> String {
        String::from_utf8_lossy(&[self.identifier(), b".", self.password()].concat()).into()
    }
}

pub fn build_challenge(nonce: &str) -> String {
    format!(r#"realm="default",nonce="{nonce}",qop="auth",charset=utf-8,algorithm=md5-sess"#)
}

/// Returns the client's token, and the server's proof that it knows the token too.
pub fn verify_response(response: &[u8], nonce: &str, key: &Key) -> Option<(Secret, String)> {
    // Every value that matters is base64, hex or a fixed word, so none has a comma or an escape.
    let fields: HashMap<_, _> = (str::from_utf8(response).ok()?.split(','))
        .filter_map(|field| field.split_once('='))
        .map(|(name, value)| (name.trim(), value.trim_matches('"')))
        .collect();
    let [user, client_nonce, nonce_count, uri, client_digest] =
        ["username", "cnonce", "nc", "digest-uri", "response"].map(|name| fields.get(name).copied());
    let (user, client_nonce, nonce_count, uri) = (user?, client_nonce?, nonce_count?, uri?);
    let claims = String::from_utf8(STANDARD.decode(user).ok()?).ok()?;
    let signature = key.compute_signature(&claims);
    let parameters = DigestParameters {
        user,
        realm: "default",
        password: &STANDARD.encode(signature.expose()),
        nonce,
        client_nonce,
        nonce_count,
        uri,
    };
    bool::from(parameters.compute_digest("AUTHENTICATE").as_bytes().ct_eq(client_digest?.as_bytes())).then(|| {
        (Secret::new(format!("{claims}.{}", signature.expose())), format!("rspauth={}", parameters.compute_digest("")))
    })
}

/// Builds a client's response to [`build_challenge`].
pub fn build_response(challenge: &[u8], token: &Token) -> String {
    let challenge = String::from_utf8_lossy(challenge);
    let nonce = challenge.split_once("nonce=\"").and_then(|(_, suffix)| suffix.split('"').next()).unwrap_or_default();
    let (user, password) = (&STANDARD.encode(token.identifier()), &STANDARD.encode(token.password()));
    let parameters = DigestParameters {
        user,
        realm: "default",
        password,
        nonce,
        client_nonce: "c",
        nonce_count: "00000001",
        uri: "/default",
    };
    let digest = parameters.compute_digest("AUTHENTICATE");
    format!(r#"username="{user}",nonce="{nonce}",nc=00000001,cnonce="c",digest-uri="/default",response={digest}"#)
}

struct DigestParameters<'a> {
    user: &'a str,
    realm: &'a str,
    password: &'a str,
    nonce: &'a str,
    client_nonce: &'a str,
    nonce_count: &'a str,
    uri: &'a str,
}

impl DigestParameters<'_> {
    fn compute_digest(&self, method: &str) -> String {
        let Self { user, realm, password, nonce, client_nonce, nonce_count, uri } = self;
        let compute_md5_hex = |bytes: &[u8]| hex::encode(Md5::digest(bytes));
        let secret = Md5::digest(format!("{user}:{realm}:{password}"));
        let session_hash = compute_md5_hex(&[&secret[..], format!(":{nonce}:{client_nonce}").as_bytes()].concat());
        let request_hash = compute_md5_hex(format!("{method}:{uri}").as_bytes());
        compute_md5_hex(format!("{session_hash}:{nonce}:{nonce_count}:{client_nonce}:auth:{request_hash}").as_bytes())
    }
}

#[cfg(test)]
mod tests {
    use heddle_protocol::tokens::NodeClaims;

    use super::*;

    #[test]
    fn digests_match_the_example_of_rfc_2831() {
        let parameters = DigestParameters {
            user: "chris",
            realm: "elwood.innosoft.com",
            password: "secret",
            nonce: "OA6MG9tEQGm2hh",
            client_nonce: "OA6MHXh6VqTrRk",
            nonce_count: "00000001",
            uri: "imap/elwood.innosoft.com",
        };
        assert_eq!(parameters.compute_digest("AUTHENTICATE"), "d388dad90d4bbd760a152321f2143af7");
        assert_eq!(parameters.compute_digest(""), "ea40f60335c427b5527b84dbabcdfffd");
    }

    #[test]
    fn response_is_valid_for_one_nonce_and_one_key() {
        let [key, other_key] = ["a", "b"].map(|letter| Key::new(&Secret::new(letter.repeat(64))).unwrap());
        let signed_token = key.sign(&NodeClaims::default());
        let response = build_response(
            build_challenge("n").as_bytes(),
            &Token::from_heddle_token(&signed_token, USER_TOKEN_KIND, ""),
        );
        assert_eq!(verify_response(response.as_bytes(), "n", &key).unwrap().0.expose(), signed_token);
        assert!(
            verify_response(response.as_bytes(), "m", &key).is_none()
                && verify_response(response.as_bytes(), "n", &other_key).is_none()
        );
    }
}
