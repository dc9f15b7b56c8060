// Package filecopy is the work of "nexusd cp". It uses the nodes' file tools and their links.
package filecopy

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/nexusd/nexusd/broker/internal/routing/transfer"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// Options say how to copy.
type Options struct {
	Client               *api.Client
	Recursive, Overwrite bool
	// RetryFor is how long a transfer that has begun may make no progress because a node or the broker is away.
	RetryFor time.Duration
	// Progress is told how far each step has come, and Notice why a transfer waits. They are not called concurrently.
	Progress func(step string, done, total int64)
	Notice   func(text string)
}

// Result describes a finished copy.
type Result struct {
	Source string `json:"source"`
	// Target is the copy: NODE:PATH or a local path. Path is its absolute path on its machine.
	Target string `json:"target"`
	Folder bool   `json:"folder"`
	wire.Stored
	// Resumed is how many bytes an earlier try had left at the target.
	Resumed int64 `json:"resumed_bytes,omitempty"`
}

type copier struct{ Options }

// Copy copies a file or folder. The source, the target or both are NODE:PATH.
func Copy(ctx context.Context, opts Options, source, target string) (Result, error) {
	c := copier{opts}
	from, to := parseLocation(runtime.GOOS, source), parseLocation(runtime.GOOS, target)
	switch {
	case source == "" || target == "":
		return Result{}, errors.New("SOURCE and TARGET cannot be empty")
	case from.node == "" && to.node == "":
		return Result{}, errors.New("both paths are local; write a node's as NODE:PATH")
	}
	if err := cmp.Or(c.findNode(ctx, &from), c.findNode(ctx, &to)); err != nil {
		return Result{}, err
	}
	run := c.between
	if from.node == "" {
		run = c.upload
	} else if to.node == "" {
		run = c.download
	}
	result, err := run(ctx, from, to)
	switch {
	case err == nil:
	case ctx.Err() != nil && from.node != "" && to.node != "":
		return Result{}, errors.New("interrupted; the copy is cancelled")
	case ctx.Err() != nil:
		return Result{}, errors.New("interrupted; repeat the command to resume")
	default: // it may quote a node
		text := cliutil.OneLine(cmp.Or(c.checkLogin(ctx), from.checkReached(err), to.checkReached(err), err).Error())
		return Result{}, errors.New(strings.Replace(text, "set overwrite", "add --overwrite", 1))
	}
	result.Source, result.Target = from.String(), location{node: to.node, path: result.Path}.String()
	return result, nil
}

// checkLogin reports a login that has ended, which its links show only by being gone.
func (c copier) checkLogin(ctx context.Context) error {
	if c.Client.Remote == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, 3*time.Second)
	defer cancel()
	if _, err := api.WhoAmI.Call(ctx, c.Client); fault.Is(err, fault.Unauthorized) {
		return err
	}
	return nil
}

func (c copier) checkRecursive(source location, isFolder bool) error {
	if isFolder && !c.Recursive {
		return fmt.Errorf("%s is a folder; add -r to copy it", source)
	}
	return nil
}

// call runs a tool as the user, and decodes its structured result.
func (c copier) call(ctx context.Context, tool string, arguments map[string]any, into any) error {
	raw, err := c.Client.CallTool(ctx, tool, mcp.Encode(arguments))
	if _, answered := errors.AsType[*fault.Error](err); answered {
		return err
	} else if err != nil {
		return connectionError{err}
	}
	return decodeResult(raw, into)
}

func decodeResult(raw mcp.Raw, into any) error {
	result := mcp.AsObject(raw)
	if result.Flag("isError") {
		var texts []string
		for _, block := range result.Array("content") {
			texts = append(texts, mcp.AsObject(block).Text("text"))
		}
		return errors.New(strings.Join(texts, " "))
	}
	if err := json.Unmarshal(result.Get("structuredContent"), into); err != nil {
		return fmt.Errorf("the node's answer is not that of its file tools: %w", err)
	}
	return nil
}

// newRequest leaves a link's host to the Client, so that the link cannot lead to another.
func newRequest(ctx context.Context, method, link string, body io.Reader) (*http.Request, error) {
	path, err := transfer.LinkPath(link)
	if err != nil {
		return nil, err
	}
	return http.NewRequestWithContext(ctx, method, "http://localhost"+path, body)
}

// connectionError is a failure between this command and the broker.
type connectionError struct{ error }

func (e connectionError) Unwrap() error { return e.error }

// send returns a successful response.
func (c copier) send(request *http.Request) (*http.Response, error) {
	response, err := c.Client.RoundTrip(request)
	if err != nil {
		return nil, connectionError{err}
	}
	if response.StatusCode/100 != 2 {
		defer response.Body.Close()
		return nil, fault.FromResponse(response)
	}
	return response, nil
}

func isTransient(err error) bool {
	_, isConnection := errors.AsType[connectionError](err)
	return isConnection || slices.Contains([]fault.Code{
		fault.NodeOffline, fault.NodeBusy, fault.RateLimited, fault.Unavailable, fault.OutcomeUnknown, fault.Cancelled,
	}, fault.CodeOf(err))
}

const retryPause = 250 * time.Millisecond

// retry repeats an attempt whose failure may pass. An attempt returns how many bytes the target has.
func (c copier) retry(ctx context.Context, attempt func() (int64, error)) error {
	furthest, deadline := int64(-1), time.Time{}
	for {
		reached, err := attempt()
		if err == nil || !isTransient(err) || ctx.Err() != nil {
			return err
		}
		if reached > furthest {
			furthest, deadline = reached, time.Now().Add(c.RetryFor)
			if c.RetryFor > 0 {
				c.Notice(fmt.Sprintf("The transfer has stopped (%v). Trying again for %v.", err, c.RetryFor))
			}
		}
		if !time.Now().Before(deadline) || !clock.Sleep(ctx, retryPause) {
			return fmt.Errorf("%w (repeat the command to resume)", err)
		}
	}
}

// meter is a writer that reports a step's progress.
type meter struct {
	report      func(step string, done, total int64)
	step        string
	done, total int64
}

func (m *meter) Write(p []byte) (int, error) {
	m.done += int64(len(p))
	m.report(m.step, m.done, m.total)
	return len(p), nil
}

const bufferSize = 512 << 10

// copyAll is io.CopyN in large steps, which ends with ctx. It is no error if from has fewer bytes.
func copyAll(ctx context.Context, to io.Writer, from io.Reader, size int64) (total int64, err error) {
	buffer := make([]byte, min(size, bufferSize))
	for ; total < size && err == nil; err = cmp.Or(err, context.Cause(ctx)) {
		n, readErr := from.Read(buffer[:min(size-total, bufferSize)])
		n, err = to.Write(buffer[:n])
		total += int64(n)
		if err = cmp.Or(err, readErr); err == io.EOF { //nolint:errorlint // only io.EOF itself is an end
			return total, nil
		}
	}
	return total, err
}
