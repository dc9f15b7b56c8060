package fault

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
)

// Body is the JSON of a failed HTTP request.
type Body struct {
	OK    bool   `json:"ok"`
	Error *Error `json:"error"`
}

// FromResponse returns the failure that resp reports. An answer in another
// form, such as a proxy's error page, is described by its status.
func FromResponse(resp *http.Response) error {
	var body Body
	if json.NewDecoder(io.LimitReader(resp.Body, 64<<10)).Decode(&body) == nil && body.Error != nil &&
		body.Error.Code != "" {
		return body.Error
	}
	return fmt.Errorf("the server answered %q, which is not a broker's answer; check the address and any proxy in "+
		"front of it", resp.Status)
}
