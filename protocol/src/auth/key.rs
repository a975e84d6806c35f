//! Signs and verifies tokens with HS256.

use std::collections::HashSet;

use aws_lc_rs::hmac;
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use jsonwebtoken::{Algorithm, DecodingKey, Validation};
use serde::Serialize;

use super::{Claims, Secret};
use crate::{Code, Problem};

#[derive(Serialize)]
struct AudienceClaims<'a, C> {
    aud: &'static str,
    #[serde(flatten)]
    claims: &'a C,
}

/// `{"typ":"JWT","alg":"HS256"}` in base64url, and the separator: the prefix of every token.
const ENCODED_JWT_HEADER: &str = "eyJ0eXAiOiJKV1QiLCJhbGciOiJIUzI1NiJ9.";

/// Signs and verifies tokens.
#[derive(Clone)]
pub struct Key {
    signing: hmac::Key,
    decoding: DecodingKey,
}

impl Key {
    /// Fails if the secret is too short to be safe.
    pub fn new(secret: &Secret) -> Result<Self, Problem> {
        let bytes = secret.expose().as_bytes();
        match DecodingKey::from_secret(bytes) {
            Ok(decoding) if bytes.len() >= 32 => {
                Ok(Self { signing: hmac::Key::new(hmac::HMAC_SHA256, bytes), decoding })
            }
            _ => Err(Problem::new(Code::InvalidRequest, "a signing key must have at least 32 bytes")),
        }
    }

    /// Every grant is signed, and `jsonwebtoken` would prepare the header and the key anew for each.
    pub fn sign<C: Claims>(&self, claims: &C) -> String {
        let mut json = Vec::with_capacity(256);
        serde_json::to_writer(&mut json, &AudienceClaims { aud: C::AUDIENCE, claims }).expect("claims are plain data");
        let mut token = String::with_capacity(json.len() * 2);
        token.push_str(ENCODED_JWT_HEADER);
        URL_SAFE_NO_PAD.encode_string(json, &mut token);
        let signature = hmac::sign(&self.signing, token.as_bytes());
        token.push('.');
        URL_SAFE_NO_PAD.encode_string(signature, &mut token);
        token
    }

    /// Returns the signature segment of the token whose header and payload segments are `claims`.
    pub fn compute_signature(&self, claims: &str) -> Secret {
        Secret::new(URL_SAFE_NO_PAD.encode(hmac::sign(&self.signing, claims.as_bytes())))
    }

    pub fn verify<C: Claims>(&self, token: &str) -> Result<C, Problem> {
        let mut validation = Validation::new(Algorithm::HS256);
        validation.validate_exp = false;
        validation.required_spec_claims = HashSet::from(["aud".into()]);
        validation.set_audience(&[C::AUDIENCE]);
        jsonwebtoken::decode(token, &self.decoding, &validation).map(|token| token.claims).map_err(|_| {
            Problem::new(Code::Unauthenticated, format!("this call needs {}", C::EXPECTED_TOKEN_DESCRIPTION))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        Name,
        auth::{NodeClaims, UserClaims},
    };

    fn create_key(letter: &str) -> Key {
        Key::new(&Secret::new(letter.repeat(64))).unwrap()
    }

    #[test]
    fn signed_token_matches_the_jwt_library() {
        let claims = UserClaims { jti: Name::from_static("é"), created: 5 };
        let secret = jsonwebtoken::EncodingKey::from_secret("a".repeat(64).as_bytes()).unwrap();
        let header = jsonwebtoken::Header::new(Algorithm::HS256);
        let token = jsonwebtoken::encode(&header, &AudienceClaims { aud: "user", claims: &claims }, &secret).unwrap();
        assert_eq!(create_key("a").sign(&claims), token);
        let (signing_input, signature) = token.rsplit_once('.').unwrap();
        assert_eq!(create_key("a").compute_signature(signing_input).expose(), signature);
    }

    #[test]
    fn token_is_valid_only_for_its_key_and_audience() {
        let token = create_key("a").sign(&UserClaims { jti: Name::from_static("t1"), created: 5 });
        assert_eq!(create_key("a").verify::<UserClaims>(&token).unwrap().created, 5);
        assert!(create_key("b").verify::<UserClaims>(&token).is_err());
        // A join token has no other required claim, so only the audience distinguishes it.
        assert!(create_key("a").verify::<NodeClaims>(&token).is_err());
    }
}
