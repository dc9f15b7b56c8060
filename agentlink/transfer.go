package agentlink

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"io/fs"
	"strconv"
	"strings"
	"time"

	"github.com/nexusd/nexusd/agentlink/internal/share"
	"github.com/nexusd/nexusd/agentlink/internal/upload"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/lenient"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

var errNotWritable = fault.New(fault.Expired, "The node no longer has a writable share.")

func (a *agent) uploadTool() Tool {
	schema := mcp.Raw(`{"type":"object","properties":{` +
		`"path":{"type":"string","description":"Absolute, or relative to the first writable folder"},` +
		`"size_bytes":{"type":"integer","minimum":0},"sha256":{"type":"string"},"overwrite":{"type":"boolean"},` +
		`"modified":{"type":"string","description":"RFC 3339"},"mode":{"type":"string","description":"Octal"},` +
		`"archive":{"type":"boolean","description":"Unpack a tar as the folder path"}},"required":["path"]}`)
	input := lenient.Compile(schema)
	return Tool{
		Name: wire.UploadTool, InputSchema: schema, destructive: true,
		Description: "Get an expiring URL that saves one file in a writable shared folder. " +
			"Send it with curl -T FILE URL, or have the user open the URL in a browser.",
		Handler: func(_ context.Context, call *Call) (json.RawMessage, error) {
			if !a.tunnel.CarriesUploads() {
				return nil, errors.New("this broker is too old to carry uploads; upgrade nexusd")
			}
			var args uploadArgs
			// With a misspelt checksum ignored, the file would go unchecked.
			if err := readKnownArguments(input, call, &args); err != nil {
				return nil, err
			}
			request, err := args.request(call.credential)
			if err != nil {
				return nil, err
			}
			prepared, err := a.uploads.Prepare(request)
			return Structured(prepared), err
		},
	}
}

type uploadArgs struct {
	Path               string
	Size               *int64 `json:"size_bytes"`
	SHA256             string
	Modified, Mode     string
	Overwrite, Archive bool
}

func (args uploadArgs) request(credential string) (upload.Request, error) {
	r := upload.Request{
		Credential: credential, Size: wire.Unknown, SHA256: strings.ToLower(args.SHA256),
		Target: share.Target{Path: args.Path, Overwrite: args.Overwrite, Folder: args.Archive},
	}
	if args.Path == "" {
		return r, errors.New("path is required")
	}
	if args.Size != nil {
		if r.Size = *args.Size; r.Size < 0 {
			return r, errors.New("size_bytes must not be negative")
		}
	}
	if digest, err := hex.DecodeString(r.SHA256); r.SHA256 != "" && (err != nil || len(digest) != sha256.Size) {
		return r, errors.New("sha256 must be 64 hex digits")
	}
	if args.Modified != "" {
		var err error
		if r.Attributes.Modified, err = time.Parse(time.RFC3339, args.Modified); err != nil {
			return r, errors.New("modified must be a time such as 2026-01-31T12:00:00Z")
		}
	}
	if args.Mode != "" {
		mode, err := strconv.ParseUint(args.Mode, 8, 9)
		if err != nil {
			return r, errors.New("mode must be plain permission bits in octal, such as 0644")
		}
		r.Attributes.Mode = new(fs.FileMode(mode))
	}
	return r, nil
}

func (a *agent) writeFile(write wire.FileWrite, data []byte) error {
	if a.uploads == nil {
		return errNotWritable
	}
	return a.uploads.Write(write, data)
}

// serveFiles answers the broker's own requests under wire.FilesPath.
func (a *agent) serveFiles(ctx context.Context, target string, call wire.Call) (mcp.Raw, error) {
	var request wire.FileRequest
	if json.Unmarshal(call.Arguments, &request) != nil || request.Offset < wire.Unknown || request.Size < wire.Unknown {
		return nil, fault.New(fault.InvalidArgument, "The request about a file is not valid.")
	}
	var state wire.UploadState
	var err error
	switch {
	case target == wire.DiscardPath:
		a.builtin.files.Discard(call.Credential, request.ID)
		if a.uploads != nil {
			a.uploads.Discard(call.Credential, request.ID)
		}
	case a.uploads == nil:
		err = errNotWritable
	case target == wire.UploadStatusPath:
		state, err = a.uploads.Status(call.Credential, request.ID)
	case target == wire.UploadOpenPath:
		state, err = a.uploads.Open(ctx, call.Credential, request)
	case target == wire.UploadCommitPath:
		state, err = a.uploads.Commit(ctx, call.Credential, request)
	default:
		err = fault.New(fault.NotFound, "The node does not know this request about a file.")
	}
	return mcp.Encode(state), err
}
