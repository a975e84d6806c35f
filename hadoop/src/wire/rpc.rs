//! The envelope of a call, and authentication.

messages! {
    RequestHeader {
        3 call_id: optional sint32 Option<i32>,
        4 client_id: optional bytes Option<Vec<u8>>,
    }
    MethodHeader {
        1 method: optional string Option<String>,
        2 protocol: optional string Option<String>,
    }
    ReplyHeader {
        1 call_id: optional uint32 Option<u32>,
        2 status: optional int32 Option<i32>,
        4 class: optional string Option<String>,
        5 message: optional string Option<String>,
        6 detail: optional int32 Option<i32>,
        7 client_id: optional bytes Option<Vec<u8>>,
    }
    Sasl {
        2 state: optional int32 Option<i32>,
        3 token: optional bytes Option<Vec<u8>>,
        4 offers: repeated message Vec<SaslOffer>,
    }
    SaslOffer {
        1 method: optional string Option<String>,
        2 mechanism: optional string Option<String>,
        3 protocol: optional string Option<String>,
        4 server: optional string Option<String>,
        5 challenge: optional bytes Option<Vec<u8>>,
    }
    Token {
        1 identifier: optional bytes Option<Vec<u8>>,
        2 password: optional bytes Option<Vec<u8>>,
        3 kind: optional string Option<String>,
        4 service: optional string Option<String>,
    }
    /// The protobuf format of a credentials file.
    Credentials {
        1 tokens: repeated message Vec<Credential>,
        2 secrets: repeated message Vec<Credential>,
    }
    Credential {
        1 alias: optional bytes Option<Vec<u8>>,
        2 token: optional message Option<Token>,
        3 secret: optional bytes Option<Vec<u8>>,
    }
}
