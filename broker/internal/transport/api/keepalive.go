package api

import (
	"context"
	"net/http"
	"net/url"
	"sync"
	"time"

	"github.com/coder/websocket"

	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

// A proxy hangs up on a response that stays silent, which would cancel a long call or command.

const keepAliveParam = "keep_alive"

// CallTool calls a tool, for however long that takes.
func (c *Client) CallTool(ctx context.Context, tool string, arguments mcp.Raw) (mcp.Raw, error) {
	if c.Remote == nil {
		return CallTool.Send(ctx, c, arguments, tool)
	}
	return CallTool.WithQuery(url.Values{keepAliveParam: {"true"}}).Send(ctx, c, arguments, tool)
}

// keepingAlive runs call, and sends spaces meanwhile if the request asks for that. The first of them fixes the status,
// so a later error becomes the tool's result.
func (r *request) keepingAlive(call func() (mcp.Raw, error)) (mcp.Raw, error) {
	if r.query(keepAliveParam) != "true" {
		return call()
	}
	stop := every(r.Context(), r.api.KeepAlive, func(context.Context) {
		r.w.Header().Set("Content-Type", "application/json")
		r.w.Header().Set("Cache-Control", "no-store")
		r.w.Header().Set("X-Accel-Buffering", "no")
		r.begun = true
		_, _ = r.w.Write([]byte{' '}) // a client that has left ends the call
		_ = http.NewResponseController(r.w).Flush()
	})
	defer stop()
	result, err := call()
	if stop(); r.begun && err != nil {
		return mcp.ErrorResult(fault.Public(r.Context(), err).Error()), nil
	}
	return result, err
}

// keepPinging pings a command's user until stop.
func keepPinging(ctx context.Context, conn *websocket.Conn, interval time.Duration) (stop func()) {
	return every(ctx, interval, func(ctx context.Context) {
		ctx, cancel := context.WithTimeout(ctx, max(interval, 10*time.Second))
		defer cancel()
		_ = conn.Ping(ctx) // a user who is being asked for input sends no pong yet
	})
}

// every calls do after each interval, until stop has returned.
func every(ctx context.Context, interval time.Duration, do func(context.Context)) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	var running sync.WaitGroup
	running.Go(func() {
		for clock.Sleep(ctx, interval) {
			do(ctx)
		}
	})
	return func() {
		cancel()
		running.Wait()
	}
}
