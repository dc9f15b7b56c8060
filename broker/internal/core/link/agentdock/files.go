package agentdock

import (
	"context"
	"encoding/json"
	"time"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	chunkTimeout = time.Minute
	// minHashRate is in bytes a second. The node hashes the whole file before it answers a read at its start.
	minHashRate = 5 << 20
)

// QueueShare implements fleet.Queueing. Each chunk is a whole message, which the node encodes first and sends by
// itself.
func (*peer) QueueShare() float64 { return 0.5 }

// ReadFile implements fleet.Link. Reads change nothing, so one of a download that is under way is sent again on the
// next link.
func (p *peer) ReadFile(ctx context.Context, read wire.FileRead, buffer []byte, underWay bool) error {
	arguments := mcp.Encode(map[string]any{"artifact_id": read.ID, "offset": read.Offset, "max_bytes": len(buffer)})
	timeout := chunkTimeout
	if read.Offset == 0 && len(buffer) > 0 {
		timeout += time.Duration(min(read.Size/minHashRate, 3600)) * time.Second
	}
	for {
		used, _ := p.link()
		result, err := p.invoke(ctx, &request{operation: readArtifact, arguments: arguments, timeout: timeout})
		lost := used == nil || used.ctx.Err() != nil
		switch {
		case err == nil:
			return decodeChunk(result, read, buffer)
		case fault.Is(err, nodeFailure): // it gives every cause this code
			return fault.New(fault.Expired, "The node no longer has this file, or it has changed. Publish it again.")
		case !lost || ctx.Err() != nil:
			return err
		// Reads that were asked for before the first byte went out belong to the download too.
		case !underWay && (used == nil || len(buffer) == 0):
			return p.offline()
		}
		if err := p.awaitLink(ctx); err != nil {
			return err
		}
	}
}

func decodeChunk(result mcp.Raw, read wire.FileRead, buffer []byte) error {
	var chunk struct {
		ID     string `json:"artifact_id"`
		Size   int64  `json:"size_bytes"`
		Offset int64  `json:"offset"`
		Data   []byte `json:"data_base64"`
	}
	if json.Unmarshal(result, &chunk) != nil ||
		(wire.FileRead{ID: chunk.ID, Size: chunk.Size, Offset: chunk.Offset}) != read ||
		len(chunk.Data) != len(buffer) {
		return fault.New(fault.FileCorrupt,
			"The node answered with other bytes than those that were asked for. Publish the file again.")
	}
	copy(buffer, chunk.Data)
	return nil
}
