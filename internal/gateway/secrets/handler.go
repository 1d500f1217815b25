package secrets

import (
	"compress/gzip"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httputil"
	"net/url"
	"slices"
	"strings"

	"langbox/internal/gateway/netpolicy"
)

// maxPlaceholders bounds how much one secret can add to a request.
const maxPlaceholders = 8

// credentialHeaders are those in which APIs expect a key. Servers reflect many others, such as Origin, Cookie and
// X-Request-Id, in part or in a form that no mask finds.
var credentialHeaders = []string{
	"Authorization", "Api-Key", "Apikey", "Api-Token", "X-Api-Key", "X-Api-Token",
	"X-Auth-Key", "X-Auth-Token", "X-Access-Token", "Private-Token", "X-Goog-Api-Key", "X-Subscription-Token",
	"Ocp-Apim-Subscription-Key", "X-Rapidapi-Key", "Xi-Api-Key", "X-Figma-Token",
}

// A Handler serves one session's requests to one origin.
type Handler struct {
	Origin netpolicy.Origin
	Grants []Grant                   // those that are not for the origin are ignored
	Used   func(secret, host string) // called before a request with the secret is sent
	Log    *slog.Logger
}

// Handle passes a request on with the values in place of the placeholders, and masks the values in the response.
func (h *Handler) Handle(w http.ResponseWriter, r *http.Request, proxy *httputil.ReverseProxy) {
	r = r.Clone(r.Context())
	var values, used []string
	for _, grant := range h.Grants {
		if !slices.Contains(grant.Origins, h.Origin) {
			continue
		}
		// Every value is masked, because a server can also echo what an earlier request has sent.
		value, err := grant.Read()
		values = append(values, grant.remember(value)...)
		switch count := substitute(r, grant, value); {
		case count == 0:
			h.explainPlaceholder(r.Header, grant)
		case count > maxPlaceholders:
			text := fmt.Sprintf("langbox: a request may have the secret %s at most %d times", grant.Env, maxPlaceholders)
			http.Error(w, text, http.StatusBadRequest)
			return
		case err != nil:
			h.Log.Warn("cannot read a secret", "secret", grant.Env, "error", err)
			text := "langbox: the file of the secret " + grant.Env + " cannot be read; the operator can run `langbox doctor`"
			http.Error(w, text, http.StatusBadGateway)
			return
		default:
			used = append(used, grant.Env)
		}
	}
	for _, name := range used {
		h.Used(name, h.Origin.String())
	}
	askForReadableResponse(r.Header)
	m := newMask(values)
	proxy.ModifyResponse = func(response *http.Response) error { return m.response(response, used != nil) }
	defer m.header(w.Header()) // The proxy adds the trailers last.
	proxy.ServeHTTP(maskedWriter{w, m}, r)
}

// substitute replaces a placeholder in the parts of a request that may have the value, also inside Basic
// authentication. It returns how many it has found, and stops replacing after [maxPlaceholders].
func substitute(r *http.Request, grant Grant, value string) (found int) {
	replace := func(text, value string) string {
		if found += strings.Count(text, grant.Placeholder); found > maxPlaceholders {
			return text
		}
		return strings.ReplaceAll(text, grant.Placeholder, value)
	}

	start := grant.PathPrefix + grant.Placeholder
	if rest, ok := strings.CutPrefix(r.URL.EscapedPath(), start); ok && grant.PathPrefix != "" {
		r.URL.RawPath = replace(start, url.PathEscape(value)) + rest
		r.URL.Path, _ = url.PathUnescape(r.URL.RawPath) // Both parts are valid.
	}
	pairs := strings.Split(r.URL.RawQuery, "&")
	for i, pair := range pairs {
		// Some servers start another parameter at a semicolon.
		if name, _, _ := strings.Cut(pair, "="); slices.Contains(grant.Query, name) && !strings.Contains(pair, ";") {
			pairs[i] = replace(pair, url.QueryEscape(value))
		}
	}
	r.URL.RawQuery = strings.Join(pairs, "&")

	for name, texts := range r.Header {
		isName := func(other string) bool { return strings.EqualFold(name, other) }
		if !slices.ContainsFunc(credentialHeaders, isName) && !slices.ContainsFunc(grant.Headers, isName) {
			continue
		}
		for i, text := range texts {
			if strings.Contains(text, grant.Placeholder) {
				texts[i] = replace(text, value)
			} else if scheme, encoded, _ := strings.Cut(text, " "); strings.EqualFold(scheme, "Basic") {
				pair, err := base64.StdEncoding.DecodeString(strings.TrimSpace(encoded))
				if err == nil && strings.Contains(string(pair), grant.Placeholder) {
					texts[i] = scheme + " " + base64.StdEncoding.EncodeToString([]byte(replace(string(pair), value)))
				}
			}
		}
	}
	return found
}

// explainPlaceholder logs a header that has kept a placeholder, because the server will only say that the key is wrong.
func (h *Handler) explainPlaceholder(header http.Header, grant Grant) {
	for name := range header {
		if strings.Contains(header.Get(name), grant.Placeholder) {
			h.Log.Info("a header got no secret; if the API reads its key there, add it to the secret's `headers`",
				"secret", grant.Env, "header", fmt.Sprintf("%.64s", name))
			return
		}
	}
}

// askForReadableResponse removes each request for a form of response in which a mask could not find a value.
func askForReadableResponse(header http.Header) {
	header.Set("Accept-Encoding", "identity")
	header.Del("Sec-WebSocket-Extensions")
	if !strings.EqualFold(header.Get("Upgrade"), "websocket") {
		header.Del("Upgrade")
	}
	header.Del("Range") // Ranges could fetch an echo in pieces, also the echo of an earlier request.
}

var errUnreadable = errors.New("the response is in a form that cannot be searched for a secret")

func (m *mask) response(r *http.Response, hasSecret bool) error {
	m.header(r.Header) // The proxy writes the header of a WebSocket itself.
	if stream, ok := r.Body.(io.ReadWriteCloser); ok && r.StatusCode == http.StatusSwitchingProtocols {
		if r.Header.Get("Sec-WebSocket-Extensions") != "" {
			return errUnreadable
		}
		r.Body = newWebSocket(stream, m)
		return nil
	}
	body := io.Reader(r.Body)
	isEmpty := r.ContentLength == 0 || r.StatusCode == http.StatusNotModified || r.Request.Method == http.MethodHead
	switch encoding := strings.ToLower(strings.Join(r.Header.Values("Content-Encoding"), ",")); {
	case encoding == "" || encoding == "identity" || isEmpty:
	case encoding == "gzip" && r.StatusCode != http.StatusPartialContent:
		var err error
		if body, err = gzip.NewReader(body); err != nil {
			return err
		}
		r.Header.Del("Content-Encoding")
		r.Header.Del("Content-Length")
	case hasSecret:
		return errUnreadable
	}
	r.Body = struct {
		io.Reader
		io.Closer
	}{m.reader(body), r.Body}
	return nil
}

// A maskedWriter masks each header that is sent, including those of informational responses.
type maskedWriter struct {
	http.ResponseWriter
	mask *mask
}

func (w maskedWriter) WriteHeader(status int) {
	w.mask.header(w.Header())
	w.ResponseWriter.WriteHeader(status)
}

// Unwrap lets the proxy flush, and take over the connection.
func (w maskedWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }
