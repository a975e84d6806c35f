//! Hadoop's credentials file of tokens and secrets, in the Writable and protobuf formats.

use prost::Message;

use crate::{
    exception::{RemoteException, Result},
    wire::{Credential, Credentials, Token},
};

const WRITABLE_HEADER: &[u8] = b"HDTS\0";
const PROTOBUF_HEADER: &[u8] = b"HDTS\x01";

impl Credentials {
    /// Bytes after the last secret are ignored as padding.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let credentials = match (bytes.strip_prefix(WRITABLE_HEADER), bytes.strip_prefix(PROTOBUF_HEADER)) {
            (Some(body), _) => WritableReader(body).read_credentials(),
            (_, Some(body)) => Self::decode_length_delimited(body).ok(),
            _ => bytes.is_empty().then(Self::default),
        };
        credentials.ok_or_else(|| RemoteException::new("the launch context's credentials are malformed"))
    }

    pub fn add_token(&mut self, token: Token) {
        self.tokens.push(Credential { alias: Some(token.kind().into()), token: Some(token), secret: None });
    }

    /// Encodes the Writable format, which every version of Hadoop reads.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut output = WRITABLE_HEADER.to_vec();
        write_count(&mut output, self.tokens.len());
        for entry in &self.tokens {
            let token = entry.token.clone().unwrap_or_default();
            write_items(
                &mut output,
                &[
                    entry.alias(),
                    token.identifier(),
                    token.password(),
                    token.kind().as_bytes(),
                    token.service().as_bytes(),
                ],
            );
        }
        write_count(&mut output, self.secrets.len());
        self.secrets.iter().for_each(|entry| write_items(&mut output, &[entry.alias(), entry.secret()]));
        output
    }
}

/// A count above 127 is encoded as this value minus the count's length in bytes, followed by those bytes.
const MULTIBYTE_COUNT_BASE: u8 = 0x90;

fn write_count(output: &mut Vec<u8>, count: usize) {
    let significant_bytes = &(count as u64).to_be_bytes()[(count as u64 | 1).leading_zeros() as usize / 8..];
    output.extend((count > 127).then_some(MULTIBYTE_COUNT_BASE - significant_bytes.len() as u8));
    output.extend(significant_bytes);
}

fn write_items(output: &mut Vec<u8>, items: &[&[u8]]) {
    for item in items {
        write_count(output, item.len());
        output.extend(*item);
    }
}

struct WritableReader<'a>(&'a [u8]);

impl WritableReader<'_> {
    fn read_count(&mut self) -> Option<usize> {
        match *self.0.split_off_first()? {
            single_byte @ ..=127 => Some(single_byte.into()),
            marker @ 0x8c..MULTIBYTE_COUNT_BASE => {
                let bytes = self.0.split_off(..usize::from(MULTIBYTE_COUNT_BASE - marker))?;
                Some(bytes.iter().fold(0, |count, byte| count << 8 | usize::from(*byte)))
            }
            _ => None,
        }
    }

    fn read_item(&mut self) -> Option<Vec<u8>> {
        let length = self.read_count()?;
        self.0.split_off(..length).map(<[u8]>::to_vec)
    }

    fn read_text(&mut self) -> Option<String> {
        String::from_utf8(self.read_item()?).ok()
    }

    fn read_credentials(&mut self) -> Option<Credentials> {
        let mut credentials = Credentials::default();
        for _ in 0..self.read_count()? {
            let alias = Some(self.read_item()?);
            let token = Token {
                identifier: Some(self.read_item()?),
                password: Some(self.read_item()?),
                kind: Some(self.read_text()?),
                service: Some(self.read_text()?),
            };
            credentials.tokens.push(Credential { alias, token: Some(token), secret: None });
        }
        for _ in 0..self.read_count()? {
            credentials.secrets.push(Credential {
                alias: Some(self.read_item()?),
                token: None,
                secret: Some(self.read_item()?),
            });
        }
        Some(credentials)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_round_trip_in_both_formats_and_corrupt_input_never_panics() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let mut original = Credentials::default();
            for length in [0, 127, 128, 255, 256, 70_000].into_iter().filter(|_| rng.bool()) {
                original.add_token(Token::from_heddle_token(&format!("{}.b", "a".repeat(length)), "kind", "service"));
                original.secrets.push(Credential { alias: Some(vec![1]), token: None, secret: Some(vec![7; length]) });
            }
            let mut encoded = original.to_bytes();
            assert_eq!(Credentials::from_bytes(&[&encoded[..], &[0; 9]].concat()).as_ref(), Ok(&original));
            assert_eq!(
                Credentials::from_bytes(&[PROTOBUF_HEADER, &original.encode_length_delimited_to_vec()].concat()),
                Ok(original)
            );
            assert!(Credentials::from_bytes(&encoded[..rng.usize(1..encoded.len())]).is_err());
            let index = rng.usize(..encoded.len().min(40));
            encoded[index] = rng.u8(..);
            _ = Credentials::from_bytes(&encoded);
        }
    }
}
