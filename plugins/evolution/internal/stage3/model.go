// Package stage3 asks an outside model for the lessons that the fleet has missed,
// and hands them to a node as proposals. It changes no record itself.
package stage3

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"net/url"
	"strings"
	"time"
	"unicode"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/secrets"
)

const (
	maxTimeoutSeconds = 300
	minInterval       = 60
	maxInterval       = 7 * 24 * 60
	maxModel          = 512
	maxKey            = 64 << 10
	maxReply          = 4 << 20
)

// Settings are the owner's.
type Settings struct {
	Enabled         bool   `json:"enabled" jsonschema:"Whether Stage 3 runs on its schedule. You can start a run yourself either way."`
	Endpoint        string `json:"endpoint" jsonschema:"The URL of an OpenAI-compatible chat API, such as http://127.0.0.1:11434 for Ollama."`
	Model           string `json:"model" jsonschema:"The chat model, as the endpoint names it."`
	APIKey          string `json:"api_key" secret:"true" jsonschema:"Sent to the endpoint as a bearer token. A local server may need none."`
	ContextTokens   int    `json:"context_tokens" jsonschema:"The size of the model's context, as its server is set up, from 2048 tokens. A run sends what fits in three quarters of it."`
	TimeoutSeconds  int    `json:"timeout_seconds" jsonschema:"How long the model may take to answer, from 1 to 300 seconds."`
	IntervalMinutes int    `json:"interval_minutes" jsonschema:"The pause after each run, from 60 minutes to 10080, which is a week."`
}

// Defaults leave Stage 3 off.
var Defaults = Settings{ContextTokens: defaultContext, TimeoutSeconds: 60, IntervalMinutes: 360}

var errNotConfigured = sdk.Errorf("STAGE3_NOT_CONFIGURED",
	`Stage 3 has no model. Run "nexusd plugin config evolution endpoint=URL model=NAME".`)

func (s Settings) configured() bool { return s.Endpoint != "" && s.Model != "" }

// resolved checks the settings, and completes the endpoint.
func (s Settings) resolved() (_ Settings, err error) {
	s.Endpoint = strings.TrimSpace(s.Endpoint)
	s.Model = strings.TrimSpace(s.Model)
	s.APIKey = strings.TrimSpace(s.APIKey)
	switch {
	case s.TimeoutSeconds < 1 || s.TimeoutSeconds > maxTimeoutSeconds:
		err = sdk.Invalidf("timeout_seconds must be from 1 to %d.", maxTimeoutSeconds)
	case s.IntervalMinutes < minInterval || s.IntervalMinutes > maxInterval:
		err = sdk.Invalidf("interval_minutes must be from %d to %d.", minInterval, maxInterval)
	case s.ContextTokens < minContext || s.ContextTokens > maxContext:
		err = sdk.Invalidf("context_tokens must be from %d to %d.", minContext, maxContext)
	case len(s.Model) > maxModel:
		err = sdk.Invalidf("model may have %d bytes.", maxModel)
	case len(s.APIKey) > maxKey || strings.ContainsFunc(s.APIKey, unicode.IsControl):
		err = sdk.Invalidf("api_key must be one line of at most %d KiB.", maxKey>>10)
	case s.Enabled && !s.configured():
		err = sdk.Invalidf("Stage 3 cannot be enabled without an endpoint and a model.")
	case s.Endpoint != "":
		s.Endpoint, err = chatURL(s.Endpoint)
	}
	return s, err
}

// WarnAboutKey warns of a change that would send the stored key to another server.
func WarnAboutKey(_ context.Context, current, next Settings) (string, error) {
	_, err := next.resolved()
	was := sdk.Endpoint{URL: current.Endpoint, Key: current.APIKey}
	return was.KeyWarning(sdk.Endpoint{URL: next.Endpoint, Key: next.APIKey}), err
}

// chatURL's errors do not repeat the address, which may hold a password.
func chatURL(address string) (string, error) {
	u, err := url.Parse(address)
	switch {
	case err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Hostname() == "":
		return "", sdk.Invalidf("endpoint must be an http or https URL, such as http://127.0.0.1:11434.")
	case u.User != nil:
		return "", sdk.Invalidf("endpoint may not hold a user name or a password; set api_key instead.")
	}
	u.Path = strings.TrimRight(u.Path, "/")
	if u.Path == "" {
		u.Path = "/v1"
	}
	u.Path = strings.TrimSuffix(u.Path, "/chat/completions") + "/chat/completions"
	return u.String(), nil
}

// A redirect would take the input to a server that the owner did not choose.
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

// ask makes one chat completion, and returns the candidates in it.
func (s Settings) ask(ctx context.Context, instructions, input string) ([]json.RawMessage, error) {
	ctx, cancel := context.WithTimeout(ctx, time.Duration(s.TimeoutSeconds)*time.Second)
	defer cancel()
	// Nothing optional is sent: reasoning models refuse a temperature, and servers differ on response_format.
	status, body, err := s.post(ctx, map[string]any{
		"model": s.Model, "messages": []message{{"system", instructions}, {"user", input}},
	})
	if failure, ok := errors.AsType[*url.Error](err); ok {
		err = failure.Err // without the URL, whose query may hold a key
	}
	switch {
	case errors.Is(err, context.DeadlineExceeded):
		return nil, modelFailed("The model did not answer within %d s. Raise timeout_seconds.", s.TimeoutSeconds)
	case err != nil:
		return nil, modelFailed("The endpoint cannot be reached: %v.", err)
	case status/100 == 3:
		return nil, modelFailed(
			"The endpoint answered with a redirect (%d), which is not followed. Set endpoint to the final URL.", status)
	case status/100 != 2:
		return nil, modelFailed("The endpoint answered %d %s. %s", status, http.StatusText(status), s.explanation(body))
	case len(body) > maxReply:
		return nil, modelFailed("The endpoint's reply is larger than %d MiB.", maxReply>>20)
	}
	content, err := s.contentOf(body, instructions+input)
	if err != nil {
		return nil, err
	}
	return candidatesOf(content)
}

// contentOf returns the model's text, if it read the whole prompt and finished its answer.
func (s Settings) contentOf(body []byte, prompt string) (string, error) {
	var reply struct {
		Choices []struct {
			Message      message
			FinishReason string `json:"finish_reason"`
		}
		Usage struct {
			PromptTokens int `json:"prompt_tokens"`
		}
	}
	switch {
	case json.Unmarshal(body, &reply) != nil || len(reply.Choices) == 0:
		return "", modelFailed("The endpoint's reply is not a chat completion. %s", s.explanation(body))
	case wasCut(prompt, reply.Usage.PromptTokens, s.ContextTokens):
		return "", modelFailed("The endpoint seems to have cut the input: it read %d tokens. "+
			"Give the model a larger context, or set context_tokens to the size that it has.", reply.Usage.PromptTokens)
	case reply.Choices[0].FinishReason == "length":
		return "", modelFailed("The model's answer was cut off at its length limit. " +
			"Give the model a larger context or output limit, or lower context_tokens.")
	case reply.Choices[0].FinishReason == "content_filter":
		return "", modelFailed("The endpoint's content filter cut the model's answer off.")
	}
	return reply.Choices[0].Message.Content, nil
}

func (s Settings) post(ctx context.Context, payload any) (status int, body []byte, err error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, s.Endpoint, strings.NewReader(encode(payload)))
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

// explanation is the endpoint's error message, without the API key, which it may quote.
func (s Settings) explanation(body []byte) string {
	var reply struct{ Error any }
	_ = json.Unmarshal(body, &reply) // any other body explains nothing
	if object, ok := reply.Error.(map[string]any); ok {
		reply.Error = object["message"]
	}
	text, _ := reply.Error.(string)
	if text == "" {
		return "Check endpoint, model and api_key."
	}
	if s.APIKey != "" {
		text = strings.ReplaceAll(text, s.APIKey, secrets.Redacted)
	}
	return redactBrief(text)
}
