package stage3

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/secrets"
)

const maxReply = 4 << 20

// A redirect would take the input to a place that the owner did not choose.
var chatClient = &http.Client{
	CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
}

func modelFailed(format string, args ...any) error {
	return sdk.Errorf("STAGE3_MODEL_FAILED", format, args...)
}

type message struct {
	Role    string `json:"role"`
	Content string `json:"content"`
}

// ask makes one chat completion, and returns its text.
func (s Settings) ask(ctx context.Context, instructions, input string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, time.Duration(s.TimeoutSeconds)*time.Second)
	defer cancel()
	status, body, err := s.post(ctx, map[string]any{
		"model": s.Model, "temperature": 0, "response_format": map[string]string{"type": "json_object"},
		"messages": []message{{"system", instructions}, {"user", input}},
	})
	if failure, ok := errors.AsType[*url.Error](err); ok {
		err = failure.Err // without the URL, whose query may hold a key
	}
	var reply struct {
		Choices []struct{ Message message }
	}
	switch {
	case errors.Is(err, context.DeadlineExceeded):
		return "", modelFailed("The model did not answer within %d s. Raise timeout_seconds.", s.TimeoutSeconds)
	case err != nil:
		return "", modelFailed("The endpoint cannot be reached: %v.", err)
	case status/100 == 3:
		return "", modelFailed(
			"The endpoint answered with a redirect (%d), which is not followed. Set endpoint to the final URL.", status)
	case status/100 != 2:
		return "", modelFailed("The endpoint answered %d %s. %s", status, http.StatusText(status), s.explanation(body))
	case len(body) > maxReply:
		return "", modelFailed("The endpoint's reply is larger than %d MiB.", maxReply>>20)
	case json.Unmarshal(body, &reply) != nil || len(reply.Choices) == 0:
		return "", modelFailed("The endpoint's reply is not a chat completion. Check endpoint.")
	}
	return reply.Choices[0].Message.Content, nil
}

func (s Settings) post(ctx context.Context, payload any) (status int, body []byte, err error) {
	if body, err = json.Marshal(payload); err != nil {
		return 0, nil, err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, s.Endpoint, bytes.NewReader(body))
	if err != nil {
		return 0, nil, err
	}
	request.Close = true // the next call is hours away
	request.Header.Set("Content-Type", "application/json")
	if s.APIKey != "" {
		request.Header.Set("Authorization", "Bearer "+s.APIKey)
	}
	response, err := chatClient.Do(request)
	if err != nil {
		return 0, nil, err
	}
	defer response.Body.Close()
	body, err = io.ReadAll(io.LimitReader(response.Body, maxReply+1))
	return response.StatusCode, body, err
}

// explanation is the endpoint's own account of a failure, which may quote the key.
func (s Settings) explanation(body []byte) string {
	var reply struct{ Error struct{ Message string } }
	if json.Unmarshal(body, &reply) != nil || reply.Error.Message == "" {
		return "Check endpoint, model and api_key."
	}
	if s.APIKey != "" {
		reply.Error.Message = strings.ReplaceAll(reply.Error.Message, s.APIKey, secrets.Redacted)
	}
	return brief(reply.Error.Message)
}
