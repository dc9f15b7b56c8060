package live

import (
	"bytes"
	"context"
	"encoding/json"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/nexusd/nexusd/plugins/live/internal/chat"
	"github.com/nexusd/nexusd/sdk"
)

// defaultWait is below the idle timeout of common proxies.
const defaultWait = 25 * time.Second

// none is the body of a route that takes none.
type none struct{}

// route is sdk.JSON for a handler that needs the request. It refuses an unknown
// field, since a misspelt "agents" would lend a key to all of them.
func route[In any](handler func(*http.Request, In) (any, error)) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		sdk.JSON(func(_ context.Context, body json.RawMessage) (any, error) {
			var in In
			decoder := json.NewDecoder(bytes.NewReader(body))
			decoder.DisallowUnknownFields()
			if err := decoder.Decode(&in); err != nil && len(body) > 0 {
				return nil, sdk.Invalidf("The request's JSON is not what this route takes: %.200s.",
					strings.TrimPrefix(err.Error(), "json: "))
			}
			return handler(r, in)
		}).ServeHTTP(w, r)
	})
}

// numberIn returns nil for a parameter that is missing or empty.
func numberIn(r *http.Request, name string) (*uint64, error) {
	text := strings.TrimSpace(r.URL.Query().Get(name))
	if text == "" {
		return nil, nil
	}
	number, err := strconv.ParseUint(text, 10, 63)
	if err != nil {
		return nil, sdk.Invalidf("%s must be a whole number, from 0 up.", name)
	}
	return &number, nil
}

func orZero(number *uint64) uint64 {
	if number == nil {
		return 0
	}
	return *number
}

func waitIn(r *http.Request) (time.Duration, error) {
	text := strings.TrimSpace(r.URL.Query().Get("wait"))
	if text == "" {
		return defaultWait, nil
	}
	seconds, err := strconv.ParseFloat(text, 64)
	if valid := err == nil && seconds >= 0; !valid {
		return 0, sdk.Invalidf("wait must be a number of seconds, from 0 up.")
	}
	return time.Duration(min(seconds, chat.MaxWait.Seconds()) * float64(time.Second)), nil
}
