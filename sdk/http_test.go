package sdk_test

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/nexusd/nexusd/sdk"
)

func TestAJSONRouteActsOnlyOnceItsBodyHasEnded(t *testing.T) {
	for end, want := range map[error]int{io.EOF: http.StatusOK, errors.New("cut off"): http.StatusBadRequest} {
		ran := false
		route := sdk.JSON(func(context.Context, map[string]int) (bool, error) {
			ran = true
			return true, nil
		})
		body := io.MultiReader(strings.NewReader(`{"a":1}`), iotest.ErrReader(end))
		answer := httptest.NewRecorder()
		route.ServeHTTP(answer, httptest.NewRequestWithContext(t.Context(), http.MethodPost, "/", body))
		if answer.Code != want || ran != (want == http.StatusOK) {
			t.Errorf("after %v: status %d, and the handler ran: %t", end, answer.Code, ran)
		}
	}
}
