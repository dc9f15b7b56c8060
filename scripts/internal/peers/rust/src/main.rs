//! A small stdio server on the official Rust SDK.

use rmcp::handler::server::wrapper::{Json, Parameters};
use rmcp::model::{CallToolResult, ContentBlock};
use rmcp::{ErrorData, ServiceExt, schemars, tool, tool_router, transport::stdio};

#[derive(serde::Deserialize, schemars::JsonSchema)]
struct Terms {
    a: i64,
    b: i64,
}

#[derive(serde::Serialize, schemars::JsonSchema)]
struct Total {
    sum: i64,
}

#[derive(Clone)]
struct Peer;

#[tool_router(server_handler)]
impl Peer {
    #[tool(description = "Add two whole numbers.")]
    fn add(&self, Parameters(Terms { a, b }): Parameters<Terms>) -> Json<Total> {
        Json(Total { sum: a + b })
    }

    #[tool(description = "Return an image.")]
    fn picture(&self) -> CallToolResult {
        CallToolResult::success(vec![ContentBlock::image("R0lGODlh", "image/gif")])
    }

    #[tool(description = "Always fail.")]
    fn fail(&self) -> Result<String, ErrorData> {
        Err(ErrorData::internal_error("out of paper", None))
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    Peer.serve(stdio()).await?.waiting().await?;
    Ok(())
}
